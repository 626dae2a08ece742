// This file decodes the mbarrier instructions.
#include "mbarrier.h"

namespace ptxsim {
namespace {

constexpr uint32_t kMbarrierBytes = 8;
constexpr int kLargestCount = (1 << 20) - 1;  // This bounds arrivals, and bytes of either sign.

Mbarrier& find(Thread& t, SharedAddress at) {
  const auto found = at.cta.shared.mbarriers.find(at.offset);
  if (found == at.cta.shared.mbarriers.end()) {
    fail(kRace, "no mbarrier has been initialised at %#x yet", at.cta.address(at.offset));
  }
  const Access& init = found->second.init;
  if (!t.clock.initialized.covers(init.epoch)) {
    if (!t.clock.done.covers(init.epoch)) report_race("the mbarrier at", at.offset, init);
    if (&at.cta != &t.cta) {
      fail(kMissingFence, "no fence.mbarrier_init follows %s", describe(init.site).c_str());
    }
  }
  return found->second;
}

// A parity identifies only the last phase. Each warp's wait for that phase must therefore happen
// before the next one completes, or the warp could have come too late and waited for ever.
void check_no_wait_was_outrun(const Mbarrier& barrier) {
  for (const auto& [_, waits] : barrier.waits) {
    const auto known = [&](const Access& wait) {
      return barrier.accumulated.done.covers(wait.epoch);
    };
    if (std::none_of(waits.begin(), waits.end(), known)) {
      fail(kDeadlock, "completes phase %u, and so %s could have missed the phase before",
           barrier.phase, describe(waits[0].site).c_str());
    }
  }
}

void update(Mbarrier& barrier, const Clock& acquired, int arrivals, int more_bytes) {
  barrier.accumulated.join(acquired);
  barrier.pending_arrivals -= arrivals;
  barrier.pending_bytes += more_bytes;
  if (barrier.pending_arrivals < 0) {
    fail(kIllegalInstruction, "phase %u has had all its %d arrivals, and lacks %d bytes",
         barrier.phase, barrier.expected_arrivals, barrier.pending_bytes);
  }
  if (std::abs(barrier.pending_bytes) > kLargestCount) {
    fail(kIllegalInstruction, "an mbarrier cannot count %d bytes", barrier.pending_bytes);
  }
  if (barrier.pending_arrivals || barrier.pending_bytes) return;
  check_no_wait_was_outrun(barrier);
  barrier.waits.clear();
  barrier.pending_arrivals = barrier.expected_arrivals;
  barrier.released = barrier.accumulated;
  ++barrier.phase;
  barrier.waiters.wake();
}

Action initialize(Statement& s) {
  s.require({"b64"});
  const Space space = s.space();
  const Address address = s.address();
  const Slot count = s.value();
  return [=](Thread& t) {
    const int arrivals = t.u32(count);
    if (arrivals < 1 || arrivals > kLargestCount) {
      fail(kIllegalInstruction, "an mbarrier cannot count %d arrivals", arrivals);
    }
    touch(t, resolve(t, space, address), kMbarrierBytes, Use::kWrite);
    const auto [cta, offset] = locate(t, resolve(t, space, address));
    cta.shared.mbarriers[offset] = {offset, t.access(Use::kWrite), arrivals, arrivals};
    if (t.cluster.waivers.init_fence) t.clock.initialized.add(t.now);
    cta.shared.mbarrier_parts[offset / SharedMemory::kCellBytes] |=
        cell_parts(offset, offset + kMbarrierBytes);
  };
}

Action arrive(Statement& s) {
  s.require({"b64"});
  s.accept("release");
  s.accept_any({"cta", "cluster"});
  const bool expects_bytes = s.accept("expect_tx");
  const Space space = s.space();
  s.value();  // Only a wait without .parity could use the state operand.
  const Address address = s.address();
  const Slot count = s.value_or(1);
  return [=](Thread& t) {
    const SharedAddress at = locate(t, resolve(t, space, address));
    if (&at.cta != &t.cta) at.cta.track_until_exit(t.access(Use::kWrite));
    update(find(t, at), t.clock, expects_bytes ? 1 : t.u32(count),
           expects_bytes ? t.u32(count) : 0);
    t.tick();
  };
}

// One failure may be a poll, after which the thread has other work. A second in the same place is a
// spin loop, so the thread sleeps until the phase changes.
Action try_wait(Statement& s) {
  s.require({"parity", "b64"});
  s.require_any({"shared::cta", "shared"});
  s.accept("acquire");
  s.accept_any({"cta", "cluster"});
  const Slot passed = s.value();
  const Address address = s.address();
  const Slot parity = s.value();
  s.value_or(0);  // The time limit is ignored.
  return [=](Thread& t) {
    if (t.u32(parity) > 1) fail(kIllegalInstruction, "%u is not a parity", t.u32(parity));
    Mbarrier& barrier = find(t, locate(t, resolve(t, Space::kShared, address)));
    t[passed] = barrier.phase % 2 != t.u32(parity);
    if (t[passed]) {
      t.failed_wait = {};
      t.clock.join(barrier.released);
      barrier.waits[t.warp.index].push_back(t.access(Use::kRead));
    } else {
      const FailedWait failure{t.instruction, &barrier};
      if (std::exchange(t.failed_wait, failure) == failure) barrier.waiters.add(t);
    }
  };
}

}  // namespace

void signal_later(Thread& issuer, SharedAddress at, const Access& work, int arrivals, int bytes) {
  Mbarrier& barrier = find(issuer, at);
  at.cta.track_until_exit(work);
  Clock acquired = issuer.clock;
  acquired.done.add(work.epoch);
  issuer.tick();
  issuer.cluster.later(work, [=, &barrier] { update(barrier, acquired, arrivals, -bytes); });
}

std::vector<Cta*> multicast_targets(Cluster& cluster, uint16_t mask) {
  if (!mask || mask >> cluster.ctas.size()) {
    fail(kIllegalInstruction, "the mask %#x does not fit a cluster of %zu", mask,
         cluster.ctas.size());
  }
  std::vector<Cta*> targets;
  for (Cta& cta : cluster.ctas) {
    if (mask >> cta.rank & 1) targets.push_back(&cta);
  }
  return targets;
}

std::vector<Decoder> mbarrier_decoders() {
  return {
      {"mbarrier.init", initialize}, {"mbarrier.arrive", arrive}, {"mbarrier.try_wait", try_wait}};
}

}  // namespace ptxsim
