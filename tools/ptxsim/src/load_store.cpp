// This file decodes loads, stores, atomics, cp.async and address conversions.
#include <cstring>

#include "spaces.h"

namespace ptxsim {
namespace {

int vector_length(Statement& s) { return s.accept("v2") ? 2 : s.accept("v4") ? 4 : 1; }

// Global memory has no caches here, and every CTA sees a write at once.
void accept_ordering(Statement& s, std::string_view order) {
  if (s.accept(order)) s.require({"gpu", "global"});
  s.accept("cg");
}

Action do_nothing(Statement&) {
  return [](Thread&) {};
}

// A prefetch never faults, whatever its address.
Action prefetch(Statement& s) {
  s.address();
  return do_nothing(s);
}

Action load(Statement& s) {
  s.accept("nc");
  accept_ordering(s, "acquire");
  const Space space = s.space();
  const Type type = s.type();
  const std::vector<Slot> to = s.list(vector_length(s));
  const Address from = s.address();
  return [=](Thread& t) {
    const uint8_t* data = touch(t, resolve(t, space, from), to.size() * type.bytes(), Use::kRead);
    for (size_t i = 0; i < to.size(); ++i) {
      uint64_t value = 0;
      std::memcpy(&value, data + i * type.bytes(), type.bytes());
      t[to[i]] = type.extend(value);
    }
  };
}

Action store(Statement& s) {
  accept_ordering(s, "release");
  const Space space = s.space();
  const int bytes = s.type().bytes();
  const Address to = s.address();
  const std::vector<Slot> from = s.list(vector_length(s));
  return [=](Thread& t) {
    uint8_t data[4 * sizeof(uint64_t)];
    for (size_t i = 0; i < from.size(); ++i) std::memcpy(data + i * bytes, &t[from[i]], bytes);
    write(t, resolve(t, space, to), data, from.size() * bytes);
  };
}

// Each lane names one row of four 8 x 8 matrices, and gets the same pair of values from each.
Action load_matrices(Statement& s) {
  constexpr int kMatrices = 4, kRows = 8, kRowPairs = 4;
  s.converge_whole_warp();
  s.require({"m8n8", "x4", "shared", "b16"});
  const std::vector<Slot> to = s.list(kMatrices);
  const Address from = s.address();
  return [=](Thread& first) {
    uint32_t pairs[kWarpSize][kRowPairs];
    for (Thread& t : first.warp.lanes) {
      auto& row = pairs[t.lane()];
      std::memcpy(row, touch(t, resolve(t, Space::kShared, from), sizeof(row), Use::kRead),
                  sizeof(row));
    }
    for (Thread& t : first.warp.lanes) {
      for (int i = 0; i < kMatrices; ++i)
        t[to[i]] = pairs[i * kRows + t.lane() / kRowPairs][t.lane() % kRowPairs];
    }
  };
}

Action atomic_add(Statement& s) {
  const Space space = s.space();
  const Type type = s.type();
  if (type.is_float()) s.refuse("an atomic on floats, whose order would change the result");
  const Slot d = s.value();
  const Address at = s.address();
  const Slot step = s.value();
  s.require({"add"});
  return [=](Thread& t) {
    uint8_t* data = touch(t, resolve(t, space, at), type.bytes(), Use::kUpdate);
    uint64_t before = 0;
    std::memcpy(&before, data, type.bytes());
    const uint64_t after = before + t[step];
    std::memcpy(data, &after, type.bytes());
    t[d] = before;
  };
}

Action convert_address(Statement& s) {
  s.require({"u64"});
  const bool from_generic = s.accept("to");
  const uint64_t start = window(s.space());
  const Slot d = s.value(), a = s.value();
  return [=](Thread& t) { t[d] = from_generic ? t[a] - start : t[a] + start; };
}

Action map_address(Statement& s) {
  s.require({"shared::cluster", "u32"});
  const Slot d = s.value(), a = s.value(), rank = s.value();
  return [=](Thread& t) {
    if (t.u32(rank) >= t.cluster.ctas.size())
      fail(kOutOfBounds, "there is no rank %u", t.u32(rank));
    t[d] = t.cluster.ctas[t.u32(rank)].address(locate(t, {Space::kCluster, t.u32(a)}).offset);
  };
}

// The bytes are copied at once. A kernel cannot tell, because any access before the wait is
// reported as a race.
Action copy_async(Statement& s) {
  s.require_any({"ca", "cg"});
  s.require_any({"shared", "shared::cta"});
  s.require({"global"});
  s.accept("L2::128B");
  const Address to = s.address(), from = s.address();
  const uint32_t bytes = s.immediate();
  const Slot source_bytes = s.value_or(bytes);  // The rest is filled with zeros.
  return [=](Thread& t) {
    const SharedAddress target = locate(t, resolve(t, Space::kShared, to));
    const uint64_t source = resolve(t, Space::kGlobal, from).address;
    const uint32_t given = t.u32(source_bytes);
    if (given > bytes) fail(kIllegalInstruction, "the source is larger than the copy");
    check_alignment(target.offset, bytes, "the shared address");
    check_alignment(source, bytes, "the global address");
    const Access write{t.site(), t.cluster.open_group(t.copy_groups), Unit::kThread, Use::kWrite};
    t.cta.track_until_exit(write);
    uint8_t* const data = touch(target, bytes, write, t.clock);
    std::memset(data, 0, bytes);
    if (given) {
      std::memcpy(data, t.cluster.launch.device.memory.touch(t, source, given, Use::kRead), given);
    }
  };
}

template <Epoch Thread::* kGroups>
Action commit_group(Statement&) {
  return [](Thread& t) { t.cluster.advance(t.*kGroups); };
}

template <Epoch Thread::* kGroups>
Action wait_group(Statement& s) {
  return [unfinished = int(s.immediate())](Thread& t) {
    t.clock.done.add({(t.*kGroups).agent, (t.*kGroups).time - unfinished});
  };
}

}  // namespace

std::vector<Decoder> load_store_decoders() {
  return {{"ld", load},
          {"st", store},
          {"ldmatrix", load_matrices},
          {"atom", atomic_add},
          {"membar.gl", do_nothing},
          {"prefetch.global.L1", prefetch},
          {"cvta", convert_address},
          {"mapa", map_address},
          {"cp.async", copy_async},
          {"cp.async.commit_group", commit_group<&Thread::copy_groups>},
          {"cp.async.wait_group", wait_group<&Thread::copy_groups>},
          {"cp.async.bulk.commit_group", commit_group<&Thread::bulk_groups>},
          {"cp.async.bulk.wait_group", wait_group<&Thread::bulk_groups>},
          {"cp.async.bulk.wait_group.read", wait_group<&Thread::bulk_groups>}};
}

}  // namespace ptxsim
