// The sums that a warp holds on 16-bit tensor cores, and writing them out.
#pragma once

#include "epilogue.cuh"
#include "gate.cuh"

namespace fp4 {

// All that a tile's results need but its rows' scales. Making one takes a chain of loads.
struct Destination {
  Terms terms;
  void* out;
  int row, rows, n;
  int interleaved;  // see FragmentColumns
  Fp4Type out_type;
  bool takes_pairs;  // every other column starts an aligned pair
  bool gated;
  Fp4Swiglu swiglu;

  __device__ __forceinline__ explicit Destination(const Tile& tile)
      : terms(tile, kDecodeDeficit), row(tile.row), rows(tile.rows) {
    const Problem& problem = *tile.problem;
    out = problem.out, n = problem.n, out_type = problem.out_type;
    gated = problem.gated, swiglu = problem.swiglu;
    interleaved = interleaved_columns(problem.resident().weights);
    const int pair_bytes = out_type == kFloat32 ? 8 : 4;
    takes_pairs = n % 2 == 0 && (reinterpret_cast<uintptr_t>(out) & pair_bytes - 1) == 0;
  }
};

// As mma.sync and wgmma both lay them out: of each four, the first two are neighbouring tokens of
// the quad's first weight row, and the last two those of its second.
//
// In both ways of storing, `weight_row` is the warp's first, as the layout keeps them, and
// `scales_of(token)` gives Terms::of_row for that token of the tile and the next.
template <int kFragments, int kTokens>
struct Accumulators {
  float sums[kFragments][kTokens / 2] = {};

  // It may spoil the sums.
  template <class Scales>
  __device__ __forceinline__ void store(const Destination& to, int weight_row, Scales scales_of) {
    const Lane lane(to, weight_row);
    if (!to.takes_pairs) return store_singly(to, lane, scales_of);
    with_output(to, [&](auto* out) {
      store_pairs<kFragments>(out, to.n, to, lane, scales_of, [](Pairs&) {});
    });
  }

  template <class Out, class Scales>
  __device__ __forceinline__ void store_gated(const Destination& to, int weight_row,
                                              Scales scales_of) const {
    static_assert(kFragments == 2, "one of gate, and one of up");
    auto* const out = static_cast<Out*>(to.out);
    __builtin_assume(__isGlobal(out));
    store_pairs<1>(out, to.n / 2, to, Lane(to, weight_row), scales_of,
                   [rule = to.swiglu](Pairs& pairs) {
                     const float2 gate = pairs[0], up = pairs[1];
                     pairs[0] = {swiglu(rule, gate.x, up.x), swiglu(rule, gate.y, up.y)};
                   });
  }

 private:
  using Pairs = float2[kFragments];
  static constexpr int kMmaTokens = 8;

  // A lane's columns, and their terms.
  struct Lane {
    int token, columns[kFragments];
    ColumnTerms terms[kFragments][2];

    __device__ __forceinline__ Lane(const Destination& to, int weight_row)
        : token(threadIdx.x % 4 * 2) {
      const FragmentColumns fragments(to.interleaved, weight_row);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        columns[f] = fragments.of(f) + fragment_row(threadIdx.x % kWarpSize / 4, 0);
        terms[f][0] = to.terms.of_column(columns[f]);
        terms[f][1] = to.terms.of_column(columns[f] + 1);
      }
    }
  };

  // `at` is the first of the token's two sums in each fragment.
  __device__ __forceinline__ void finish(Pairs& pairs, const Lane& lane, int at,
                                         float scale) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      pairs[f] = {lane.terms[f][0].apply(sums[f][at], scale),
                  lane.terms[f][1].apply(sums[f][at + 2], scale)};
    }
  }

  // Stores the first kStored of a token's pairs, as `change` leaves them.
  template <int kStored, class Out, class Scales, class Change>
  __device__ __forceinline__ void store_pairs(Out* out, int width, const Destination& to,
                                              const Lane& lane, Scales scales_of,
                                              Change change) const {
    const int rows = to.rows;
    Out* firsts[kStored];
    int tokens[kStored];  // from the lane's first to the tile's end
#pragma unroll
    for (int f = 0; f < kStored; ++f) {
      firsts[f] = out + int64_t(to.row + lane.token) * width + lane.columns[f];
      tokens[f] = lane.columns[f] < width ? rows - lane.token : 0;
    }
#pragma unroll
    for (int first = 0; first < kTokens; first += kMmaTokens) {
      // A branch for every token would leave each one's chain of arithmetic to run alone.
      if (first % (2 * kMmaTokens) == 0 && first >= rows) break;
      const float2 scales = scales_of(first + lane.token);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Pairs pairs;
        finish(pairs, lane, first / 2 + i, i ? scales.y : scales.x);
        change(pairs);
#pragma unroll
        for (int f = 0; f < kStored; ++f)
          store_pair_if(first + i < tokens[f], firsts[f] + int64_t(width) * (first + i), pairs[f]);
      }
    }
  }

  // Seldom needed, so it is short rather than fast. Registers cannot be indexed, so it moves them.
  template <class Scales>
  __device__ __forceinline__ void store_singly(const Destination& to, const Lane& lane,
                                               Scales scales_of) {
#pragma unroll 1
    for (int first = 0; first < to.rows; first += kMmaTokens) {
      const float2 scales = scales_of(first + lane.token);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = first + lane.token + i;
        Pairs pairs;
        finish(pairs, lane, i, i ? scales.y : scales.x);
        with_output(to, [&](auto* out) {
          out += int64_t(to.row + token) * to.n;
#pragma unroll
          for (int f = 0; f < kFragments; ++f) {
            const int column = lane.columns[f];
            if (token < to.rows && column < to.n) out[column] = pairs[f].x;
            if (token < to.rows && column + 1 < to.n) out[column + 1] = pairs[f].y;
          }
        });
      }
#pragma unroll
      for (int i = 0; i < kFragments * (kTokens - kMmaTokens) / 2; ++i)
        sums[i % kFragments][i / kFragments] = sums[i % kFragments][i / kFragments + 4];
    }
  }
};

}  // namespace fp4
