// The scheduler interleaves a cluster's warps and asynchronous work at random, until none can
// advance.
#include <bit>
#include <list>

#include "machine.h"

namespace ptxsim {
namespace {

// A thread that runs this many instructions is taken to be in an endless loop.
constexpr uint64_t kMaxSteps = 20'000'000;

// Every lane of a warp runs the same number of instructions in a turn. Idle lanes therefore never
// fall behind a busy one, just as in a converged warp.
constexpr int kShortestTurn = 16, kLongestTurn = 256;

// A cluster takes this many turns before another runs. Some get few, so that others overtake them.
constexpr int kUsualSlice = 1024, kShortSlice = 64;

Thread& first_of(Warp& warp, uint32_t lanes) { return warp.lanes[std::countr_zero(lanes)]; }

class Scheduler {
 public:
  Scheduler(Launch& launch, uint64_t index) : cluster_(launch, index) {
    for (Cta& cta : cluster_.ctas) {
      for (Warp& warp : cta.warps) warps_.push_back(&warp);
    }
  }

  // Returns false once the cluster has ended.
  bool run_slice() {
    try {
      for (int turns = slice_; turns; --turns) {
        if (take_turn()) continue;
        if (cluster_.live_threads) report_deadlock();
        return false;
      }
      return true;
    } catch (Fault& fault) {
      fault.detail = describe(site_) + ": " + fault.detail;
      throw;
    }
  }

 private:
  bool take_turn() {
    int64_t total = 0;
    for (const Warp* warp : warps_) total += warp->ready ? warp->weight : 0;
    for (const auto& [_, queue] : cluster_.queues) total += queue.weight;
    if (!total) return false;
    int64_t ticket = cluster_.random(total);
    for (Warp* warp : warps_) {
      if (warp->ready && (ticket -= warp->weight) < 0) {
        run_warp(*warp);
        return true;
      }
    }
    auto queue = cluster_.queues.begin();
    while ((ticket -= queue->second.weight) >= 0) ++queue;
    auto& work = queue->second.work;
    site_ = work.front().first;
    work.front().second();
    work.pop_front();
    if (work.empty()) cluster_.queues.erase(queue);
    return true;
  }

  void run_warp(Warp& warp) {
    const int turn = kShortestTurn + cluster_.random(kLongestTurn - kShortestTurn);
    for (uint32_t lanes = warp.ready; lanes; lanes &= lanes - 1) {
      run_thread(first_of(warp, lanes), turn);
    }
  }

  void run_thread(Thread& t, int turn) {
    const Instruction* const code = cluster_.launch.kernel.code.data();
    site_ = t.site();
    if (t.steps > kMaxSteps) fail(kDeadlock, "still running after %lu instructions", kMaxSteps);
    for (; turn && t.warp.ready & t.lane_bit(); --turn, ++t.steps) {
      const Instruction& instruction = code[t.next++];
      if (bool(t[instruction.guard] & 1) == instruction.guard_negated) continue;
      site_.instruction = t.instruction = &instruction;
      if (instruction.convergence != Convergence::kNone) return gather(t);
      instruction.action(t);
    }
    if (t.warp.live & t.lane_bit()) return;
    for (Thread& lane : t.warp.lanes) {  // Others may have been waiting only for this lane.
      if (t.warp.gathered & lane.lane_bit()) try_to_converge(lane);
    }
  }

  static uint32_t members(const Thread& t) {
    if (t.instruction->convergence == Convergence::kWholeWarp) return ~0u;
    if (t.instruction->convergence == Convergence::kLiveLanes) return t.warp.live;
    return t.warp.live & t.u32(t.instruction->members);
  }

  void gather(Thread& t) {
    if (!(members(t) & t.lane_bit())) fail(kIllegalInstruction, "the mask omits this lane");
    t.warp.ready &= ~t.lane_bit();
    t.warp.gathered |= t.lane_bit();
    try_to_converge(t);
  }

  void try_to_converge(Thread& t) {
    Warp& warp = t.warp;
    const uint32_t needed = members(t);
    if (needed & ~warp.gathered) return;
    warp.converged.clear();
    for (uint32_t lanes = needed; lanes; lanes &= lanes - 1) {
      Thread& lane = first_of(warp, lanes);
      const bool anywhere =
          t.instruction->converges_anywhere && lane.instruction->converges_anywhere;
      if ((lane.instruction != t.instruction && !anywhere) || members(lane) != needed) return;
      warp.converged.push_back(&lane);
    }
    warp.gathered &= ~needed;
    warp.ready |= needed;
    site_ = warp.converged[0]->site();
    t.instruction->action(*warp.converged[0]);
  }

  [[noreturn]] void report_deadlock() {
    std::string waits;
    site_ = {};
    for (Warp* warp : warps_) {
      if (!warp->live) continue;
      if (warp->gathered == warp->live) {
        site_ = first_of(*warp, warp->live).site();
        fail(kIllegalInstruction, "the warp has diverged, or lost lanes, and cannot meet:%s",
             describe_waits(*warp).c_str());
      }
      if (!site_.thread) site_ = first_of(*warp, warp->live & ~warp->gathered).site();
      waits += describe_waits(*warp);
    }
    fail(kDeadlock, "every thread is waiting:%s", waits.c_str());
  }

  static std::string describe_waits(const Warp& warp) {
    std::string waits;
    const Instruction* previous = nullptr;
    for (const Thread& t : warp.lanes) {
      if (!(warp.live & t.lane_bit()) || t.instruction == previous) continue;
      previous = t.instruction;
      waits += "\n  " + describe(t.site());
      if (const auto [where, barrier] = t.failed_wait; where == t.instruction) {
        waits += text(": phase %u of the mbarrier at %#x lacks %d of %d arrivals and %d bytes",
                      barrier->phase, barrier->offset, barrier->pending_arrivals,
                      barrier->expected_arrivals, barrier->pending_bytes);
      }
    }
    return waits;
  }

  Cluster cluster_;
  const int slice_ = cluster_.random(2) ? kUsualSlice : kShortSlice;
  std::vector<Warp*> warps_;
  Site site_;  // Reports name this as the running instruction.
};

}  // namespace

void run(Launch& launch) {
  const size_t at_once = 1 + launch.device.seed % 3;
  std::list<Scheduler> running;
  uint64_t started = 0;
  do {
    while (running.size() < at_once && started < volume(launch.clusters()))
      running.emplace_back(launch, started++);
    running.remove_if([](Scheduler& cluster) { return !cluster.run_slice(); });
  } while (!running.empty() || started < volume(launch.clusters()));
}

}  // namespace ptxsim
