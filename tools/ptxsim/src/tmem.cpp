// This file decodes the instructions that allocate tensor memory, read it, and pass it between
// threads.
#include "tmem.h"

#include <bit>
#include <cstring>

namespace ptxsim {
namespace {

constexpr uint32_t kColumns = TensorMemory::kColumns, kMinColumns = 32;

uint32_t base_column(const Cta& cta) { return cta.cluster.launch.device.tmem_base; }

Cell& cell(Cta& cta, uint32_t quarter, uint32_t column) {
  return cta.tmem.cells[quarter * kColumns + column - base_column(cta)];
}

void check_allocated(const Cta& cta, uint32_t first, uint32_t count) {
  for (const auto& [start, size] : cta.tmem.allocations) {
    if (start <= first && first + count <= start + size) return;
  }
  fail(kOutOfBounds, "rank %d has not allocated tensor memory columns %u to %u", cta.rank, first,
       first + count - 1);
}

// Checks that `known` covers `earlier`. A load counts only once its warp has waited for it.
void check_finished(const Access& earlier, const VectorClock& known, uint32_t column) {
  if (!known.covers(earlier.epoch)) report_race("tensor memory column", column, earlier);
  if (earlier.unit == Unit::kTmemLoad &&
      !known.covers({earlier.site.thread->warp.tmem_loads_awaited, earlier.epoch.time})) {
    fail(kMissingFence, "no tcgen05.wait::ld follows %s", describe(earlier.site).c_str());
  }
}

void check_fenced(const Access& earlier, const Thread& issuer) {
  Epoch handed_over = earlier.epoch;
  if (earlier.unit == Unit::kTmemLoad) {
    handed_over.agent = earlier.site.thread->warp.tmem_loads_fenced;
  }
  if (issuer.tmem_view.covers(handed_over)) return;
  fail(kMissingFence, "no tcgen05.fence::%s_thread_sync lies between this and %s",
       issuer.clock.done.covers(handed_over) ? "after" : "before", describe(earlier.site).c_str());
}

// The operands of a warp-wide instruction must be the same in every lane.
void check_uniform(Thread& first, Slot slot) {
  for (const Thread* t : first.warp.converged) {
    if (t->u32(slot) != first.u32(slot)) fail(kIllegalInstruction, "lane %d disagrees", t->lane());
  }
}

// A pair allocates and frees together: whichever warp comes first waits for the other.
void sync_with_peer(Thread& first, int group_size) {
  if (group_size == 1) return;
  TensorMemory& own = first.cta.tmem;
  TensorMemory& peer = cta_group(first, group_size)[1 - first.cta.rank % 2]->tmem;
  if (++own.pair_requests <= peer.pair_requests) return peer.waiting_for_peer.wake();
  for (Thread* t : first.warp.converged) own.waiting_for_peer.add(*t);
}

uint32_t reserve(Cta& cta, uint32_t count) {
  TensorMemory& tmem = cta.tmem;
  if (!std::has_single_bit(count) || count < kMinColumns || count > tmem.largest_request) {
    fail(kIllegalInstruction, "asks for %u columns, not a power of two from %u to the %u permitted",
         count, kMinColumns, tmem.largest_request);
  }
  uint32_t first = base_column(cta);
  for (const auto& [start, size] : tmem.allocations) {
    if (start < first + count) first = start + size;
  }
  if (first + count > base_column(cta) + kColumns) {
    fail(kDeadlock, "waits for %u columns that this CTA holds itself", count);
  }
  tmem.words.resize(TensorMemory::kLanes * kColumns, ~0u);
  tmem.cells.resize(TensorMemory::kQuarters * kColumns);
  tmem.largest_request = tmem.allocations[first] = count;
  return first;
}

Action allocate(Statement& s) {
  s.converge_whole_warp();
  s.require({"b32"});
  const int group_size = s.cta_group();
  const Space space = s.space();
  const Address result = s.address();
  const Slot count = s.value();
  return [=](Thread& first) {
    check_uniform(first, count);
    const uint32_t column = reserve(first.cta, first.u32(count));
    std::memcpy(touch(first, resolve(first, space, result), sizeof(column), Use::kWrite), &column,
                sizeof(column));
    sync_with_peer(first, group_size);
  };
}

// Freeing needs no fences, but all work on the columns must be over, in both CTAs of a pair.
void check_idle(Cta& cta, uint32_t first, uint32_t count, const Thread& freer) {
  const bool loads_exempt = cta.cluster.waivers.wait_before_dealloc;
  const Access write = freer.access(Use::kWrite);
  for (uint32_t quarter = 0; quarter < TensorMemory::kQuarters; ++quarter) {
    for (uint32_t column = first; column < first + count; ++column) {
      cell(cta, quarter, column).for_each_conflict(write, [&](Access earlier) {
        // It then counts as finished when issued.
        if (loads_exempt) earlier.unit = Unit::kThread;
        check_finished(earlier, freer.clock.done, column);
      });
    }
  }
}

Action deallocate(Statement& s) {
  s.converge_whole_warp();
  s.require({"b32"});
  const int group_size = s.cta_group();
  const Slot address = s.value(), count = s.value();
  return [=](Thread& first) {
    check_uniform(first, address);
    auto& allocations = first.cta.tmem.allocations;
    const auto found = allocations.find(first.u32(address));
    if (found == allocations.end() || found->second != first.u32(count)) {
      fail(kOutOfBounds, "%u columns at %#x are not an allocation", first.u32(count),
           first.u32(address));
    }
    for (Cta* cta : cta_group(first, group_size)) {
      if (!cta->tmem.cells.empty()) check_idle(*cta, found->first, found->second, first);
    }
    allocations.erase(found);
    sync_with_peer(first, group_size);
  };
}

Action relinquish(Statement& s) {
  s.converge_whole_warp();
  s.cta_group();
  return [](Thread& first) { first.cta.tmem.largest_request = 0; };
}

// The registers are filled at once, because the hardware stalls their first use with or without
// wait::ld. That instruction protects whoever overwrites the columns next.
Action load(Statement& s) {
  s.converge_whole_warp();
  s.require({"32x32b", "b32"});
  const int count = 1 << s.require_any({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  const std::vector<Slot> to = s.list(count);
  const Address from = s.address();
  return [=](Thread& first) {
    check_uniform(first, from.base);
    const TmemAddress start = tmem_address(first, from);
    const uint32_t own_lane = first.warp.index % TensorMemory::kQuarters * kWarpSize;
    if (start.lane < TensorMemory::kLanes && start.lane != own_lane) {
      fail(kIllegalInstruction, "this warp's lanes start at %u, not %u", own_lane, start.lane);
    }
    const Access read{first.site(), first.cluster.advance(first.warp.tmem_loads), Unit::kTmemLoad};
    for (Thread& t : first.warp.lanes) {
      const uint32_t* words = touch(t.cta, start, kWarpSize, count, read, t).lane(t.lane());
      for (int i = 0; i < count; ++i) t[to[i]] = words[i];
      t.clock.done.add(read.epoch);
    }
  };
}

Action wait_for_loads(Statement& s) {
  s.converge_whole_warp();
  return for_each_lane(
      [](Thread& t) { t.clock.done.add({t.warp.tmem_loads_awaited, t.warp.tmem_loads.time}); });
}

Action fence_before_sync(Statement&) {
  return [](Thread& t) {
    t.clock.done.add({t.warp.tmem_loads_fenced, t.clock.done.of(t.warp.tmem_loads_awaited)});
  };
}

Action fence_after_sync(Statement&) {
  return [](Thread& t) { t.tmem_view = t.clock.done; };
}

}  // namespace

TmemAddress tmem_address(Thread& thread, const Address& operand) {
  return std::bit_cast<TmemAddress>(uint32_t(thread[operand.base] + operand.offset));
}

TmemView touch(Cta& cta, TmemAddress start, uint32_t lanes, uint32_t columns, const Access& access,
               const Thread& issuer) {
  if (start.lane + lanes > TensorMemory::kLanes) {
    fail(kOutOfBounds, "tensor memory has no lane %u", start.lane + lanes - 1);
  }
  check_allocated(cta, start.column, columns);
  for (uint32_t lane = start.lane; lane < start.lane + lanes; lane += kWarpSize) {
    for (uint32_t column = start.column; column < start.column + columns; ++column) {
      Cell& history = cell(cta, lane / kWarpSize, column);
      history.for_each_conflict(access, [&](const Access& earlier) {
        check_finished(earlier, issuer.clock.done, column);
        if (!cta.cluster.waivers.tcgen05_fences) check_fenced(earlier, issuer);
      });
      history.record(access);
    }
  }
  return {&cta.tmem.words[start.lane * kColumns + start.column - base_column(cta)]};
}

std::vector<Cta*> cta_group(Thread& thread, int size) {
  if (size == 1) return {&thread.cta};
  auto& ctas = thread.cluster.ctas;
  if (ctas.size() % 2) fail(kIllegalInstruction, "a cluster of %zu has no pairs", ctas.size());
  return {&ctas[thread.cta.rank & ~1], &ctas[thread.cta.rank | 1]};
}

std::vector<Decoder> tmem_decoders() {
  return {{"tcgen05.alloc", allocate},
          {"tcgen05.dealloc", deallocate},
          {"tcgen05.relinquish_alloc_permit", relinquish},
          {"tcgen05.ld", load},
          {"tcgen05.wait::ld", wait_for_loads},
          {"tcgen05.fence::before_thread_sync", fence_before_sync},
          {"tcgen05.fence::after_thread_sync", fence_after_sync}};
}

}  // namespace ptxsim
