// This file decodes Hopper's wgmma, with A in registers. Each warp computes its own 16 rows.
//
// The accumulators are updated at once. A kernel cannot tell through shared memory, because
// changing B before the wait is reported as a race. Register hazards are left to ptxas, which
// serialises any wgmma that it cannot prove safe.
#include <cstring>

#include "descriptors.h"

namespace ptxsim {
namespace {

constexpr int kRows = 16, kDepth = 16, kLargestN = 256, kStepN = 8;
constexpr uint32_t kChunkValues = kChunkBytes / sizeof(uint16_t), kChunks = kDepth / kChunkValues;
constexpr Type kSum{Type::kFloat, 32};

// Returns the value of every 16-bit pattern.
const std::vector<float>& values_of(Type type) {
  static std::map<Type::Kind, std::vector<float>> tables;
  std::vector<float>& table = tables[type.kind];
  while (table.size() <= UINT16_MAX) table.push_back(type.to_float(table.size()));
  return table;
}

int read_n(Statement& s) {
  for (int n = kStepN; n <= kLargestN; n += kStepN) {
    if (s.accept(text("m64n%dk16", n))) return n;
  }
  s.refuse("this shape");
}

// Every lane issues the instruction, but one that has waited for B is enough to show the order.
const uint8_t* read_b(Thread& first, MatrixDescriptor layout, int row, uint32_t chunk) {
  const Epoch group = first.cluster.open_group(first.warp.wgmma_groups);
  const Access read{first.site(), group, Unit::kTensorCore, Use::kRead};
  if (row == 0) first.cta.track_until_exit(read);
  return touch({first.cta, layout.offset(row, chunk)}, kChunkBytes, read, first.clock);
}

// A and D are spread over the lanes as in mma.sync, with four more accumulators for every 8
// columns.
Action multiply(Statement& s) {
  s.converge_whole_warp();
  const int n = read_n(s);
  s.require({"f32"});
  const Type input = s.type();
  s.require({input.kind == Type::kBFloat ? "bf16" : "f16"});
  const std::vector<Slot> d = s.list(n / 2), a = s.list(4);
  const Slot descriptor = s.value();
  for (const uint64_t plain : {1, 1, 1, 0}) {
    if (s.immediate() != plain) s.refuse("a wgmma that overwrites, negates or transposes");
  }
  return [=, &values = values_of(input)](Thread& first) {
    if (!first.warp.wgmma_fenced) fail(kMissingFence, "no wgmma.fence follows the last wait");
    float left[kDepth][kRows];
    for (Thread& t : first.warp.lanes) {
      if (t[descriptor] != first[descriptor])
        fail(kIllegalDescriptor, "the lanes disagree on the descriptor");
      for (int i = 0; i < 8; ++i) {
        const int k = t.lane() % 4 * 2 + i % 2 + i / 4 * 8, row = t.lane() / 4 + i / 2 % 2 * 8;
        left[k][row] = values[uint16_t(t[a[i / 2]] >> i % 2 * 16)];
      }
    }
    const auto layout =
        MatrixDescriptor::checked(first[descriptor], kChunks, MatrixDescriptor::kWgmma);
    for (int column = 0; column < n; ++column) {
      uint16_t right[kDepth];
      for (uint32_t chunk = 0; chunk < kChunks; ++chunk)
        std::memcpy(right + chunk * kChunkValues, read_b(first, layout, column, chunk),
                    kChunkBytes);
      double sums[kRows] = {};
      for (int k = 0; k < kDepth; ++k) {
        for (int row = 0; row < kRows; ++row) sums[row] += double(left[k][row]) * values[right[k]];
      }
      for (int row = 0; row < kRows; ++row) {
        Thread& holder = first.warp.lanes[row % 8 * 4 + column % kStepN / 2];
        uint64_t& sum = holder[d[column / kStepN * 4 + row / 8 * 2 + column % 2]];
        sum = kSum.from_float(kSum.to_float(sum) + sums[row]);
      }
    }
  };
}

Action fence(Statement& s) {
  s.converge_whole_warp();
  return [](Thread& first) { first.warp.wgmma_fenced = true; };
}

Action commit(Statement& s) {
  s.converge_whole_warp();
  return [](Thread& first) { first.cluster.advance(first.warp.wgmma_groups); };
}

Action wait(Statement& s) {
  s.converge_whole_warp();
  return for_each_lane([unfinished = int(s.immediate())](Thread& t) {
    t.clock.done.add({t.warp.wgmma_groups.agent, t.warp.wgmma_groups.time - unfinished});
    t.warp.wgmma_fenced = false;
  });
}

// PTX does not say how many registers a thread has, so there are none to move.
Action move_registers(Statement& s) {
  s.converge_whole_warp();
  s.require_any({"inc", "dec"});
  s.require({"u32"});
  s.immediate();
  return [](Thread&) {};
}

}  // namespace

std::vector<Decoder> warpgroup_decoders() {
  return {{"wgmma.mma_async", multiply},
          {"wgmma.fence", fence},
          {"wgmma.commit_group", commit},
          {"wgmma.wait_group", wait},
          {"setmaxnreg", move_registers}};
}

}  // namespace ptxsim
