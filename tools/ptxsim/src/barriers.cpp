// This file decodes the warp, CTA and cluster barriers, and the fences that go with them.
#include "machine.h"
#include "statement.h"

namespace ptxsim {
namespace {

Action warp_barrier(Statement& s) {
  s.converge_members(/*elsewhere=*/true);
  return [](Thread& first) {
    Clock all;
    for (Thread* t : first.warp.converged) t->release_to(all);
    for (Thread* t : first.warp.converged) t->clock.join(all);
  };
}

// The hardware counts warps, each as 32 threads however many it has left.
template <bool kWaits>
Action cta_barrier(Statement& s) {
  s.converge(Convergence::kLiveLanes);
  const Slot number = s.value(), count = s.value_or(0);
  return [=](Thread& first) {
    if (first.u32(number) >= first.cta.barriers.size() || first.u32(count) % kWarpSize) {
      fail(kIllegalInstruction, "no barrier %u for %u threads", first.u32(number),
           first.u32(count));
    }
    Barrier& barrier = first.cta.barriers[first.u32(number)];
    if (barrier.arrived && barrier.expected != int(first.u32(count))) {
      fail(kIllegalInstruction, "other warps gave this barrier a count of %d", barrier.expected);
    }
    barrier.expected = first.u32(count);
    barrier.arrived += kWarpSize;
    for (Thread* t : first.warp.converged) {
      t->release_to(barrier.accumulated);
      if (kWaits) barrier.waiters.add(*t);
    }
    barrier.complete_if_full(first.cta.live_warps() * kWarpSize);
  };
}

Action aligned_if_marked(Statement& s, Action action) {
  if (!s.accept("aligned")) return action;
  s.converge(Convergence::kLiveLanes);
  return for_each_lane(action);
}

// A relaxed arrival publishes the mbarriers whose initialisation was fenced, and nothing else.
Action cluster_arrive(Statement& s) {
  const bool relaxed = s.accept_any({"release", "relaxed"}) == 1;
  return aligned_if_marked(s, [=](Thread& t) {
    Barrier& barrier = t.cluster.barrier;
    if (t.cluster_arrivals++ != t.cluster_waits)
      fail(kIllegalInstruction, "arrives twice in a row");
    if (relaxed) {
      barrier.accumulated.initialized.join(t.clock.initialized);
    } else {
      t.release_to(barrier.accumulated);
    }
    ++barrier.arrived;
    barrier.complete_if_full(t.cluster.live_threads);
  });
}

Action cluster_wait(Statement& s) {
  s.accept("acquire");
  return aligned_if_marked(s, [](Thread& t) {
    Barrier& barrier = t.cluster.barrier;
    if (++t.cluster_waits != t.cluster_arrivals) fail(kIllegalInstruction, "has not arrived");
    if (barrier.phase < t.cluster_arrivals) return barrier.waiters.add(t);
    t.clock.join(barrier.released);
  });
}

// A fence covers every step that happens before it, in its own thread or in another.
Action fence(VectorClock Clock::* fenced) {
  return [=](Thread& t) {
    (t.clock.*fenced).join(t.clock.done);
    t.tick();
  };
}

Action proxy_fence(Statement& s) {
  s.accept_any({"shared::cta", "shared::cluster"});
  return fence(&Clock::proxied);
}

Action init_fence(Statement& s) {
  s.require({"release", "cluster"});
  return fence(&Clock::initialized);
}

}  // namespace

void Barrier::complete_if_full(int live_threads) {
  if (!arrived || arrived < (expected ? expected : live_threads)) return;
  arrived = 0;
  ++phase;
  released = std::exchange(accumulated, {});
  waiters.wake(released);
}

std::vector<Decoder> barrier_decoders() {
  return {{"bar.warp.sync", warp_barrier},        {"bar.sync", cta_barrier<true>},
          {"bar.arrive", cta_barrier<false>},     {"barrier.cluster.arrive", cluster_arrive},
          {"barrier.cluster.wait", cluster_wait}, {"fence.proxy.async", proxy_fence},
          {"fence.mbarrier_init", init_fence}};
}

}  // namespace ptxsim
