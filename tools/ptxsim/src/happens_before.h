// Races are found by tracking happens-before with vector clocks. Two accesses race unless barriers
// order the earlier one before the later. That holds or fails on every schedule alike, so one run
// finds a missing wait even when the timing hides it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace ptxsim {

struct Instruction;
struct Thread;

// An agent is anything whose steps finish in order: a thread, its cp.async groups, its tcgen05
// operations, a warp's wgmma groups, or the TMA copies to one address.
using Agent = int32_t;

// An epoch is one step of an agent, counted from 1.
struct Epoch {
  Agent agent = -1;
  int32_t time = 0;
};

// Holds the last step of each agent that is known to have finished.
class VectorClock {
 public:
  int32_t of(Agent agent) const { return size_t(agent) < times_.size() ? times_[agent] : 0; }
  bool covers(Epoch epoch) const { return of(epoch.agent) >= epoch.time; }

  void add(Epoch epoch) {
    if (covers(epoch)) return;
    grow(epoch.agent + 1);
    times_[epoch.agent] = epoch.time;
  }

  void join(const VectorClock& other) {
    grow(other.times_.size());
    std::transform(other.times_.begin(), other.times_.end(), times_.begin(), times_.begin(),
                   [](int32_t a, int32_t b) { return std::max(a, b); });
  }

 private:
  void grow(size_t size) { times_.resize(std::max(size, times_.size())); }

  std::vector<int32_t> times_;
};

// Holds what happens before a thread's current step. A barrier passes it on to other threads.
struct Clock {
  VectorClock done;
  VectorClock proxied;      // A fence.proxy.async has followed these steps.
  VectorClock initialized;  // A fence.mbarrier_init has followed these steps.

  void join(const Clock& other) {
    done.join(other.done);
    proxied.join(other.proxied);
    initialized.join(other.initialized);
  }
};

struct Site {
  const Thread* thread = nullptr;
  const Instruction* instruction = nullptr;
};

std::string describe(const Instruction& instruction);
std::string describe(Site site);

// An update is atomic: it races with reads and writes, and not with other updates.
enum class Use : uint8_t { kRead, kWrite, kUpdate };

// Names the hardware unit that makes an access. TMA and the tensor core reach shared memory through
// the async proxy.
enum class Unit : uint8_t { kThread, kTma, kTensorCore, kTmemLoad };

struct Access {
  Site site;
  Epoch epoch;
  Unit unit = Unit::kThread;
  Use use = Use::kRead;
  uint16_t parts = 0xFFFF;  // This masks the bytes of its cell.
  bool repeats = false;     // It writes the bytes that are already there.

  bool in_async_proxy() const { return unit == Unit::kTma || unit == Unit::kTensorCore; }

  // Threads may race to store the same bytes with one instruction, and the tensor core runs the
  // operations of one thread in order.
  bool may_overlap(const Access& earlier) const {
    if (repeats && site.instruction == earlier.site.instruction) return true;
    return unit == Unit::kTensorCore && epoch.agent == earlier.epoch.agent;
  }
};

// Holds the accesses to a few bytes of memory that a later access could still race with.
class Cell {
 public:
  // Calls `check` with each earlier access that `access` must be ordered after.
  template <class Check>
  void for_each_conflict(const Access& access, Check check) const {
    const auto check_all = [&](const std::vector<Access>& history) {
      for (const Access& earlier : history) {
        if (earlier.parts & access.parts && !access.may_overlap(earlier)) check(earlier);
      }
    };
    check_all(writes_);
    if (access.use != Use::kRead) check_all(reads_);
    if (access.use != Use::kUpdate) check_all(updates_);
  }

  // A write replaces every earlier access. Any other access replaces its agent's last one of that
  // kind.
  void record(const Access& access) {
    if (access.use == Use::kWrite) {
      for (auto* history : {&reads_, &updates_, &writes_}) forget(*history, access.parts);
      writes_.push_back(access);
      return;
    }
    std::vector<Access>& history = access.use == Use::kRead ? reads_ : updates_;
    const auto agent = [](const Access& earlier) { return earlier.epoch.agent; };
    auto last = std::ranges::lower_bound(history, agent(access), {}, agent);
    for (; last != history.end() && agent(*last) == agent(access); ++last) {
      if (last->parts != access.parts) continue;
      *last = access;
      return;
    }
    history.insert(last, access);
  }

 private:
  static void forget(std::vector<Access>& history, uint16_t parts) {
    for (Access& earlier : history) earlier.parts &= ~parts;
    std::erase_if(history, [](const Access& earlier) { return earlier.parts == 0; });
  }

  std::vector<Access> writes_;
  // These are sorted by agent, because a whole CTA may read one word.
  std::vector<Access> reads_, updates_;
};

}  // namespace ptxsim
