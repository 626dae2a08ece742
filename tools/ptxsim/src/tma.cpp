// This file decodes bulk copies, with or without tensor maps, and the instructions that edit and
// fence the maps.
#include <cstring>

#include "mbarrier.h"
#include "tensor_map.h"

namespace ptxsim {
namespace {

constexpr uint32_t kMapBytes = sizeof(CUtensorMap), kMapAlignment = 64, kBoxAlignment = 128;

uint8_t* global_map(Thread& t, uint64_t address, Use use) {
  check_alignment(address, kMapAlignment, "the tensor map's address");
  return t.cluster.launch.device.memory.touch(t, address, kMapBytes, use);
}

// The copy engine caches maps, and may hold whatever once lay at the same global address.
const uint8_t* acquired_map(Thread& t, uint64_t address) {
  const uint8_t* const bytes = global_map(t, address, Use::kRead);
  const AcquiredMap& acquired = t.cta.acquired_maps[address];
  const auto known = [&](Epoch fence) { return t.clock.done.covers(fence); };
  if (std::none_of(acquired.fences.begin(), acquired.fences.end(), known) ||
      std::memcmp(acquired.bytes.data(), bytes, kMapBytes)) {
    fail(kMissingFence, "this CTA has not acquired the tensor map at %#lx since it was written",
         address);
  }
  return bytes;
}

TensorMap read_map(Thread& t, const Address& operand) {
  const SpaceAddress at = resolve(t, Space::kGeneric, operand);
  TensorMap map;
  if (at.space == Space::kGlobal) {
    std::memcpy(&map, acquired_map(t, at.address), sizeof(map));
  } else if (at.space == Space::kParam) {
    // A map is larger than its alignment, so its second half is checked separately.
    touch(t, {at.space, at.address + kMapAlignment}, kMapAlignment, Use::kRead);
    std::memcpy(&map, touch(t, at, kMapAlignment, Use::kRead), sizeof(map));
  } else {
    fail(kIllegalDescriptor, "a tensor map must be in global memory or a __grid_constant__");
  }
  if (const char* rule = map.broken_rule()) fail(kIllegalDescriptor, "%s", rule);
  if (map.rank != operand.coordinates.size()) {
    fail(kIllegalDescriptor, "the tensor map has %d dimensions", map.rank);
  }
  if (!map.is_modelled()) fail(kUnknownInstruction, "this kind of tensor map is not modelled");
  return map;
}

// Holds the box that one copy moves, as rows of global memory. In shared memory the rows are dense.
class Box {
 public:
  Box(Thread& t, const Address& operand, Use use) {
    const TensorMap map = read_map(t, operand);
    row_bytes_ = map.row_bytes();
    span_ = map.swizzle_span();
    const int64_t start_bit = int64_t(int32_t(t[operand.coordinates[0]])) * map.element_bits();
    if (start_bit % (8 * kChunkBytes)) fail(kMisaligned, "a box row must start on 16 bytes");
    const int64_t start = start_bit / 8, extent = map.extents[0] * map.element_bits() / 8;
    first_ = std::clamp<int64_t>(-start, 0, row_bytes_);
    end_ = std::clamp<int64_t>(extent - start, first_, row_bytes_);

    int rows = 1;
    for (int i = 1; i < map.rank; ++i) rows *= map.box[i];
    GlobalMemory& memory = t.cluster.launch.device.memory;
    for (int row = 0; row < rows; ++row) {
      uint64_t address = map.base + start + first_;
      bool inside = first_ < end_;
      for (int i = 1, rest = row; i < map.rank; rest /= map.box[i++]) {
        const int64_t position = int64_t(int32_t(t[operand.coordinates[i]])) + rest % map.box[i];
        inside &= position >= 0 && uint64_t(position) < map.extents[i];
        address += position * map.strides[i - 1];
      }
      rows_.push_back(inside ? memory.touch(t, address, end_ - first_, use) : nullptr);
    }
  }

  uint32_t bytes() const { return rows_.size() * row_bytes_; }

  uint8_t* touch_shared(SharedAddress at, const Access& access, const Clock& clock) const {
    check_alignment(at.offset, std::max(kBoxAlignment, swizzle_period(span_)), "the tile at");
    return touch(at, bytes(), access, clock);
  }

  // What lies outside the tensor is loaded as zeros, and is not stored.
  void load(uint8_t* tile) const {
    std::memset(tile, 0, bytes());
    for_each_chunk(
        [=](uint32_t at, uint8_t* data, int size) { std::memcpy(tile + at, data, size); });
  }

  void store(const uint8_t* tile) const {
    for_each_chunk(
        [=](uint32_t at, uint8_t* data, int size) { std::memcpy(data, tile + at, size); });
  }

 private:
  template <class Copy>
  void for_each_chunk(Copy copy) const {
    for (size_t row = 0; row < rows_.size(); ++row) {
      for (uint32_t byte = first_; rows_[row] && byte < end_; byte += kChunkBytes) {
        copy(swizzle(row * row_bytes_ + byte, span_), rows_[row] + (byte - first_),
             std::min(kChunkBytes, end_ - byte));
      }
    }
  }

  uint32_t row_bytes_, span_;
  uint32_t first_, end_;        // These bytes of a row are inside the tensor.
  std::vector<uint8_t*> rows_;  // Each points to byte `first_`, or is null for a row outside.
};

// The barrier is in the CTA that is filled or, with .cta_group::2, in either CTA of its pair.
// A multicast signals, for each target, the CTA that has the same place in the target's pair.
Action tensor_load(Statement& s, int dimensions) {
  s.require({"mbarrier::complete_tx::bytes"});
  const Space space =
      s.require_any({"shared::cluster", "shared::cta"}) ? Space::kShared : Space::kCluster;
  const int pair_bit = s.cta_group() - 1;
  const bool multicast = s.accept("multicast::cluster");
  const Address tile = s.address(), map = s.address(), mbarrier = s.address();
  const Slot mask = multicast ? s.value() : 0;
  if (int(map.coordinates.size()) != dimensions) s.refuse("this number of coordinates");
  return [=](Thread& t) {
    const Box box(t, map, Use::kRead);
    const SharedAddress to = locate(t, resolve(t, space, tile));
    const SharedAddress barrier = locate(t, resolve(t, space, mbarrier));
    if ((to.cta.rank ^ barrier.cta.rank) & ~pair_bit) {
      fail(kIllegalInstruction, "cannot fill rank %d and signal rank %d", to.cta.rank,
           barrier.cta.rank);
    }
    for (Cta* cta : multicast_targets(t.cluster, multicast ? t[mask] : 1 << to.cta.rank)) {
      const Epoch epoch = t.cluster.advance(cta->tma_loads[to.offset]);
      const Access write{t.site(), epoch, Unit::kTma, Use::kWrite};
      cta->track_until_exit(write);
      uint8_t* const data = box.touch_shared({*cta, to.offset}, write, t.clock);
      t.cluster.later(write, [=] { box.load(data); });
      Cta& signalled = t.cluster.ctas.at((cta->rank & ~pair_bit) | (barrier.cta.rank & pair_bit));
      signal_later(t, {signalled, barrier.offset}, write, 0, box.bytes());
    }
  };
}

// The bytes are copied at once. A kernel cannot tell, because changing the tile before the wait is
// reported as a race.
Action tensor_store(Statement& s, int dimensions) {
  s.require({"shared::cta"});
  const Address map = s.address(), tile = s.address();
  if (int(map.coordinates.size()) != dimensions) s.refuse("this number of coordinates");
  return [=](Thread& t) {
    const Box box(t, map, Use::kWrite);
    const Access read{t.site(), t.cluster.open_group(t.bulk_groups), Unit::kTma, Use::kRead};
    if (!t.cluster.waivers.store_at_exit) t.cta.track_until_exit(read);
    box.store(box.touch_shared(locate(t, resolve(t, Space::kShared, tile)), read, t.clock));
  };
}

Action tensor_copy(Statement& s) {
  s.require({"global"});
  s.accept("tile");
  const int dimensions = 1 + s.require_any({"1d", "2d", "3d", "4d", "5d"});
  const Action action = (s.accept("bulk_group") ? tensor_store : tensor_load)(s, dimensions);
  if (s.accept("L2::cache_hint")) s.value();
  return action;
}

const uint8_t* global_run(Thread& t, const Address& start, uint32_t bytes) {
  const uint64_t address = resolve(t, Space::kGlobal, start).address;
  check_alignment(address, kChunkBytes, "the global address");
  check_alignment(bytes, kChunkBytes, "the size");
  return t.cluster.launch.device.memory.touch(t, address, bytes, Use::kRead);
}

Action plain_load(Statement& s) {
  s.require({"shared::cluster", "global", "mbarrier::complete_tx::bytes"});
  const Address target = s.address(), source = s.address();
  const Slot size = s.value();
  const Address mbarrier = s.address();
  if (s.accept("L2::cache_hint")) s.value();
  return [=](Thread& t) {
    const uint32_t bytes = t.u32(size);
    const uint8_t* const from = global_run(t, source, bytes);
    const SharedAddress to = locate(t, resolve(t, Space::kCluster, target));
    check_alignment(to.offset, kChunkBytes, "the shared address");
    const Epoch epoch = t.cluster.advance(to.cta.tma_loads[to.offset]);
    const Access write{t.site(), epoch, Unit::kTma, Use::kWrite};
    uint8_t* const data = touch(to, bytes, write, t.clock);
    t.cluster.later(write, [=] { std::memcpy(data, from, bytes); });
    signal_later(t, locate(t, resolve(t, Space::kCluster, mbarrier)), write, 0, bytes);
  };
}

Action prefetch_run(Statement& s) {
  const Address source = s.address();
  return [=, size = s.value()](Thread& t) { global_run(t, source, t.u32(size)); };
}

Action replace_field(Statement& s) {
  enum Field { kBase, kExtent, kStride };
  const int field = s.require_any({"global_address", "global_dim", "global_stride"});
  s.require({"tile", "shared::cta", "b1024", field == kExtent ? "b32" : "b64"});
  const Address address = s.address();
  const uint64_t i = field == kBase ? 0 : s.immediate();
  const Slot value = s.value();
  if (i + (field == kStride) >= TensorMap::kMaxDimensions) s.refuse("this dimension");
  return [=](Thread& t) {
    uint8_t* const bytes = touch(t, resolve(t, Space::kShared, address), kMapBytes, Use::kWrite);
    TensorMap map;
    std::memcpy(&map, bytes, sizeof(map));
    if (field == kBase) map.base = t[value];
    if (field == kExtent) map.extents[i] = t.u32(value);
    if (field == kStride) map.strides[i] = t[value];
    std::memcpy(bytes, &map, sizeof(map));
  };
}

Action publish_map(Statement& s) {
  s.converge_whole_warp();
  s.require({"global", "shared::cta", "tensormap::generic", "release", "gpu"});
  const Address to = s.address(), from = s.address();
  if (s.immediate() != kMapBytes) s.refuse("this size");
  return [=](Thread& t) {
    std::memcpy(global_map(t, resolve(t, Space::kGlobal, to).address, Use::kWrite),
                touch(t, resolve(t, Space::kShared, from), kMapBytes, Use::kRead), kMapBytes);
  };
}

Action map_fence(Statement& s) {
  s.require_any({"gpu", "sys"});
  if (s.accept("release")) return [](Thread&) {};
  s.require({"acquire"});
  const Address address = s.address();
  if (s.immediate() != kMapBytes) s.refuse("this size");
  return [=](Thread& t) {
    const SpaceAddress at = resolve(t, Space::kGeneric, address);
    if (at.space == Space::kParam) return;
    if (at.space != Space::kGlobal) fail(kIllegalInstruction, "the map is not in global memory");
    const uint8_t* const map = global_map(t, at.address, Use::kRead);
    const std::vector<uint8_t> bytes(map, map + kMapBytes);
    AcquiredMap& acquired = t.cta.acquired_maps[at.address];
    if (acquired.bytes != bytes) acquired = {bytes};
    acquired.fences.push_back(t.now);
  };
}

Action prefetch_map(Statement& s) {
  return [address = s.address()](Thread& t) {
    touch(t, resolve(t, Space::kGeneric, address), kMapAlignment, Use::kRead);
  };
}

}  // namespace

std::vector<Decoder> tma_decoders() {
  return {{"cp.async.bulk", plain_load},
          {"cp.async.bulk.prefetch.L2.global", prefetch_run},
          {"cp.async.bulk.tensor", tensor_copy},
          {"tensormap.replace", replace_field},
          {"tensormap.cp_fenceproxy", publish_map},
          {"fence.proxy.tensormap::generic", map_fence},
          {"prefetch.tensormap", prefetch_map}};
}

}  // namespace ptxsim
