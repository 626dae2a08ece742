// The state of one running cluster: its CTAs, their warps and their threads.
//
// A launch enters at runtime.cpp. parser.cpp hands each instruction to the decoder of its family
// (see statement.h), which returns a closure over this state, and scheduler.cpp runs the closures.
// Every access to shared or tensor memory is checked against earlier ones, as order.h describes.
#pragma once

#include <deque>
#include <map>
#include <utility>

#include "fault.h"
#include "launch.h"
#include "order.h"

namespace interpreter {

constexpr int kWarpSize = 32;

// A shared address is also a cluster address, with the CTA's rank in its high bits.
constexpr int kRankShift = 24;

struct Cluster;
struct Cta;
struct Warp;

// Threads that cannot go on until something happens.
class Sleepers {
 public:
  void add(Thread& thread);
  void wake(const Clock& news = {});

 private:
  std::vector<Thread*> threads_;
};

struct Mbarrier {
  uint32_t offset = 0;
  Access init;
  int expected_arrivals = 0, pending_arrivals = 0, pending_bytes = 0;
  uint32_t phase = 0;
  Clock gathering;                           // what the arrivals so far have released
  Clock released;                            // the same, when the last phase completed
  std::map<int, std::vector<Access>> waits;  // those that saw the last phase complete, by warp
  Sleepers sleepers;
};

// A CTA barrier, or the cluster's.
struct Barrier {
  int arrived = 0;
  int expected = 0;  // 0 for every thread that has not exited
  uint32_t phase = 0;
  Clock gathering, released;
  Sleepers sleepers;

  void complete_if_full(int live_threads);
};

using FailedWait = std::pair<const Instruction*, const Mbarrier*>;

struct Thread {
  Thread(Warp& warp, int index);

  uint64_t& operator[](Slot slot) { return registers[slot]; }
  uint32_t u32(Slot slot) const { return registers[slot]; }
  int lane() const { return index % kWarpSize; }
  uint32_t lane_bit() const { return 1u << lane(); }
  Site site() const { return {this, instruction}; }
  Access access(Use use) const { return {site(), now, Unit::kThread, use}; }

  // Starts a new epoch, so that those who hear of the steps so far do not take later ones as done.
  void tick() { clock.done.add({now.agent, ++now.time}); }

  void release_to(Clock& barrier) {
    barrier.join(clock);
    tick();
  }

  std::vector<uint64_t> registers;
  uint32_t next = 0;
  const Instruction* instruction = nullptr;  // running, or waiting
  uint64_t steps = 0;

  Warp& warp;
  Cta& cta;
  Cluster& cluster;
  const int index;
  std::vector<uint8_t> local;

  Epoch now;
  Clock clock;
  Times tmem_view;                 // `clock.done` at the last tcgen05.fence::after_thread_sync
  Epoch copy_groups, bulk_groups;  // the last committed, of cp.async and of TMA stores
  Epoch tensor_core;               // the last tcgen05 operation issued

  FailedWait failed_wait;
  uint32_t cluster_arrivals = 0, cluster_waits = 0;
  bool awaited_previous_launch = false;
};

struct Warp {
  Warp(Cta& cta, int index);

  Cta& cta;
  const int index;
  int weight = 0;  // its share of the scheduler's turns
  std::deque<Thread> lanes;
  uint32_t live = 0, ready = 0, gathered = 0;  // masks; gathered lanes wait for the others
  std::vector<Thread*> met;                    // the lanes of the running warp-wide instruction

  // A tcgen05.ld is handed over in three steps. Each has its own agent, so that a report can name
  // the step that was left out.
  Epoch tmem_loads;
  Agent tmem_loads_awaited, tmem_loads_fenced;

  Epoch wgmma_groups;  // the last committed
  bool wgmma_fenced = false;
};

struct SharedMemory {
  static constexpr uint32_t kCellBytes = 16;

  std::vector<uint8_t> bytes;
  std::vector<Cell> cells;
  std::vector<uint16_t> mbarrier_parts;  // of each cell
  std::map<uint32_t, Mbarrier> mbarriers;
};

struct TensorMemory {
  static constexpr uint32_t kLanes = 128, kColumns = 512, kQuarters = kLanes / kWarpSize;

  std::vector<uint32_t> words;               // [lane][column - base]
  std::vector<Cell> cells;                   // [quarter][column - base]
  std::map<uint32_t, uint32_t> allocations;  // first column to count
  uint32_t largest_request = kColumns;       // 0 once the permit is relinquished
  int pair_requests = 0;                     // allocs and deallocs, which a pair makes together
  Sleepers waiting_for_peer;
};

// A tensor map in global memory, as a CTA's proxy fences found it.
struct AcquiredMap {
  std::vector<uint8_t> bytes;
  std::vector<Epoch> fences;
};

struct Cta {
  Cta(Cluster& cluster, int rank);

  uint32_t address(uint32_t offset) const { return rank << kRankShift | offset; }
  int live_warps() const;

  // Notes work that must be known to be over when this CTA exits.
  void owe(const Access& access);

  Cluster& cluster;
  const int rank;
  Shape position;
  std::deque<Warp> warps;
  SharedMemory shared;
  TensorMemory tmem;
  std::array<Barrier, 16> barriers;
  std::map<uint64_t, AcquiredMap> acquired_maps;
  std::map<uint32_t, Epoch> tma_loads;  // the last to each offset
  std::map<Agent, Access> owed;
  Times known_at_exit;
  bool launched_dependents = false;
};

struct Cluster {
  Cluster(Launch& launch, uint64_t index);

  Agent new_agent() { return agents++; }

  // Most threads never issue asynchronous work, so its agents are made on first use.
  Epoch& started(Epoch& last) {
    if (last.agent < 0) last.agent = new_agent();
    return last;
  }

  Epoch advance(Epoch& last) { return {started(last).agent, ++last.time}; }
  Epoch open_group(Epoch& committed) { return {started(committed).agent, committed.time + 1}; }

  // Runs `work` at some later time, after the earlier work of the same agent.
  void later(const Access& access, std::function<void()> work);

  uint64_t random(uint64_t bound);

  struct Queue {
    int weight;
    std::deque<std::pair<Site, std::function<void()>>> work;
  };

  Launch& launch;
  const Waivers& waivers;
  Shape position;
  uint64_t random_state;
  Agent agents = 0;
  int live_threads = 0;
  std::deque<Cta> ctas;
  Barrier barrier;
  std::map<Agent, Queue> queues;
};

std::function<uint64_t(const Thread&)> special_register(std::string_view name);

void exit_thread(Thread& thread);

// Turns an action of one thread into that of a warp-wide instruction.
Action for_each_lane(Action action);

}  // namespace interpreter
