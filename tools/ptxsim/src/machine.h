// These types hold the state of one running cluster, with its CTAs, warps and threads.
//
// A launch enters at runtime.cpp. parser.cpp hands each instruction to the decoder of its family
// (see statement.h), which returns a closure over this state, and scheduler.cpp runs the closures.
// Every access to shared or tensor memory is checked against earlier ones, as happens_before.h
// describes.
#pragma once

#include <deque>
#include <map>
#include <utility>

#include "fault.h"
#include "happens_before.h"
#include "launch.h"

namespace ptxsim {

constexpr int kWarpSize = 32;

// A shared address is also a cluster address, with the CTA's rank in its high bits.
constexpr int kRankShift = 24;

struct Cluster;
struct Cta;
struct Warp;

// Holds threads that are blocked until an event wakes them.
class WaitQueue {
 public:
  void add(Thread& thread);
  void wake(const Clock& acquired = {});

 private:
  std::vector<Thread*> threads_;
};

struct Mbarrier {
  uint32_t offset = 0;
  Access init;
  int expected_arrivals = 0, pending_arrivals = 0, pending_bytes = 0;
  uint32_t phase = 0;
  Clock accumulated;  // The arrivals so far have released this.
  Clock released;     // This is `accumulated` as of the last completed phase.
  // These are the waits that saw the last phase complete, by warp.
  std::map<int, std::vector<Access>> waits;
  WaitQueue waiters;
};

// Models a CTA's named barrier or the cluster barrier.
struct Barrier {
  int arrived = 0;
  int expected = 0;  // 0 means every thread that has not exited.
  uint32_t phase = 0;
  Clock accumulated, released;
  WaitQueue waiters;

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

  // Starts a new epoch, so that synchronising with the steps so far does not cover later ones.
  void tick() { clock.done.add({now.agent, ++now.time}); }

  void release_to(Clock& barrier) {
    barrier.join(clock);
    tick();
  }

  std::vector<uint64_t> registers;
  uint32_t next = 0;
  const Instruction* instruction = nullptr;  // The thread is running this, or waiting at it.
  uint64_t steps = 0;

  Warp& warp;
  Cta& cta;
  Cluster& cluster;
  const int index;
  std::vector<uint8_t> local;

  Epoch now;
  Clock clock;
  VectorClock tmem_view;  // This is `clock.done` at the last tcgen05.fence::after_thread_sync.
  Epoch copy_groups, bulk_groups;  // These are the last committed cp.async and TMA store groups.
  Epoch tensor_core;               // This is the last tcgen05 operation issued.

  FailedWait failed_wait;
  uint32_t cluster_arrivals = 0, cluster_waits = 0;
  bool awaited_previous_launch = false;
};

struct Warp {
  Warp(Cta& cta, int index);

  Cta& cta;
  const int index;
  int weight = 0;  // This is its share of the scheduler's turns.
  std::deque<Thread> lanes;
  // These are lane masks. Gathered lanes wait for others.
  uint32_t live = 0, ready = 0, gathered = 0;
  std::vector<Thread*> converged;  // These lanes run the current warp-wide instruction.

  // A tcgen05.ld is handed over in three steps. Each has its own agent, so that a report can name
  // the step that was left out.
  Epoch tmem_loads;
  Agent tmem_loads_awaited, tmem_loads_fenced;

  Epoch wgmma_groups;  // This is the last committed group.
  bool wgmma_fenced = false;
};

struct SharedMemory {
  static constexpr uint32_t kCellBytes = 16;

  std::vector<uint8_t> bytes;
  std::vector<Cell> cells;
  std::vector<uint16_t> mbarrier_parts;  // This masks each cell's bytes that hold an mbarrier.
  std::map<uint32_t, Mbarrier> mbarriers;
};

struct TensorMemory {
  static constexpr uint32_t kLanes = 128, kColumns = 512, kQuarters = kLanes / kWarpSize;

  std::vector<uint32_t> words;               // [lane][column - base]
  std::vector<Cell> cells;                   // [quarter][column - base]
  std::map<uint32_t, uint32_t> allocations;  // This maps a first column to a count.
  uint32_t largest_request = kColumns;       // This is 0 once the permit is relinquished.
  int pair_requests = 0;                     // This counts a pair's joint allocs and deallocs.
  WaitQueue waiting_for_peer;
};

// Holds a tensor map in global memory as a CTA's proxy fences saw it.
struct AcquiredMap {
  std::vector<uint8_t> bytes;
  std::vector<Epoch> fences;
};

struct Cta {
  Cta(Cluster& cluster, int rank);

  uint32_t address(uint32_t offset) const { return rank << kRankShift | offset; }
  int live_warps() const;

  // Records work that must be known to have finished when this CTA exits.
  void track_until_exit(const Access& access);

  Cluster& cluster;
  const int rank;
  Shape position;
  std::deque<Warp> warps;
  SharedMemory shared;
  TensorMemory tmem;
  std::array<Barrier, 16> barriers;
  std::map<uint64_t, AcquiredMap> acquired_maps;
  std::map<uint32_t, Epoch> tma_loads;  // This has the last load to each offset.
  std::map<Agent, Access> outstanding;
  VectorClock known_at_exit;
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

}  // namespace ptxsim
