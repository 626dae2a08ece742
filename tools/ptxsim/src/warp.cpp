// This file decodes the instructions that pass registers between a warp's lanes. None of them
// orders memory.
#include "machine.h"
#include "statement.h"

namespace ptxsim {
namespace {

enum ShuffleMode { kUp, kDown, kButterfly, kIndex };

// Returns the lane that `lane` reads, or -1 if that is outside its segment.
int shuffle_source(ShuffleMode mode, int lane, uint32_t selector, uint32_t bounds) {
  const int step = selector & 31, clamp = bounds & 31, segment_mask = bounds >> 8 & 31;
  const int first = lane & segment_mask, limit = first | (clamp & ~segment_mask);
  if (mode == kUp) return lane - step >= limit ? lane - step : -1;
  const int source = mode == kDown        ? lane + step
                     : mode == kButterfly ? lane ^ step
                                          : first | (step & ~segment_mask);
  return source <= limit ? source : -1;
}

Action shuffle(Statement& s) {
  s.require({"sync", "b32"});
  const auto mode = ShuffleMode(s.require_any({"up", "down", "bfly", "idx"}));
  const Slot d = s.value(), in_range = s.second_result();
  const Slot a = s.value(), selector = s.value(), bounds = s.value();
  s.converge_members();
  return [=](Thread& first) {
    uint32_t values[kWarpSize];
    std::fill_n(values, kWarpSize, ~0u);  // An absent lane gives junk.
    for (Thread* t : first.warp.converged) values[t->lane()] = t->u32(a);
    for (Thread* t : first.warp.converged) {
      const int source = shuffle_source(mode, t->lane(), t->u32(selector), t->u32(bounds));
      (*t)[d] = values[source < 0 ? t->lane() : source];
      (*t)[in_range] = source >= 0;
    }
  };
}

Action ballot(Statement& s) {
  s.require({"sync", "ballot", "b32"});
  const Slot d = s.value(), vote = s.value();
  s.converge_members();
  return [=](Thread& first) {
    uint32_t votes = 0;
    for (Thread* t : first.warp.converged) votes |= t->u32(vote) & 1 ? t->lane_bit() : 0;
    for (Thread* t : first.warp.converged) (*t)[d] = votes;
  };
}

Action reduce(Statement& s) {
  s.require({"sync", "max", "u32"});
  const Slot d = s.value(), a = s.value();
  s.converge_members();
  return [=](Thread& first) {
    uint32_t most = 0;
    for (Thread* t : first.warp.converged) most = std::max(most, t->u32(a));
    for (Thread* t : first.warp.converged) (*t)[d] = most;
  };
}

Action elect(Statement& s) {
  s.require({"sync"});
  const Slot leader = s.value(), chosen = s.second_result();
  s.converge_members();
  return [=](Thread& first) {
    for (Thread* t : first.warp.converged) {
      (*t)[leader] = first.lane();
      (*t)[chosen] = t == &first;
    }
  };
}

// Lane 4q + r holds rows q and q + 8 of A and D, and column q of B. Of each 8 values of k, and of
// D's 8 columns, it holds numbers 2r and 2r + 1.
Action matrix_multiply(Statement& s) {
  constexpr int kM = 16, kN = 8, kK = 16;
  s.converge_whole_warp();
  s.require({"m16n8k16", "row", "col", "f32", "f32"});
  const Type input = s.type(), output{Type::kFloat, 32};
  s.require({input.kind == Type::kBFloat ? "bf16" : "f16"});
  const std::vector<Slot> d = s.list(4), a = s.list(4), b = s.list(2), c = s.list(4);
  return [=](Thread& first) {
    float left[kM][kK], right[kN][kK];
    for (Thread& t : first.warp.lanes) {
      const int q = t.lane() / 4, r = t.lane() % 4;
      for (int half = 0; half < 2; ++half) {
        const int k = 2 * r + half;
        for (int i = 0; i < 4; ++i) {
          left[q + i % 2 * 8][k + i / 2 * 8] = input.to_float(t[a[i]], half);
        }
        for (int i = 0; i < 2; ++i) right[q][k + i * 8] = input.to_float(t[b[i]], half);
      }
    }
    for (Thread& t : first.warp.lanes) {
      const int q = t.lane() / 4, r = t.lane() % 4;
      for (int i = 0; i < 4; ++i) {
        double sum = output.to_float(t[c[i]]);
        for (int k = 0; k < kK; ++k)
          sum += double(left[q + i / 2 * 8][k]) * right[2 * r + i % 2][k];
        t[d[i]] = output.from_float(sum);
      }
    }
  };
}

}  // namespace

std::vector<Decoder> warp_decoders() {
  return {{"shfl", shuffle},
          {"vote", ballot},
          {"redux", reduce},
          {"elect", elect},
          {"mma", matrix_multiply}};
}

}  // namespace ptxsim
