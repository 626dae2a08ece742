// This file has a warp's accumulators for the 16-bit tensor cores, and the code that stores them.
#pragma once

#include "common/epilogue.cuh"
#include "common/swiglu.cuh"

namespace fp4 {

// Holds everything that a tile's epilogue needs except the row scales. Constructing one takes a
// chain of dependent loads.
struct EpilogueParams {
  ScaleBias scale_bias;
  void* out;
  int row, rows, n;
  int interleaved;  // See FragmentColumns.
  Fp4Type out_type;
  bool stores_pairs;  // Every even column starts an aligned pair of outputs.
  bool fuse_swiglu;
  Fp4Swiglu swiglu;

  __device__ __forceinline__ explicit EpilogueParams(const Tile& tile)
      : scale_bias(tile, kDecodeCompensation), row(tile.row), rows(tile.rows) {
    const Problem& problem = *tile.problem;
    out = problem.out;
    n = problem.n;
    out_type = problem.out_type;
    fuse_swiglu = problem.fuse_swiglu;
    swiglu = problem.swiglu;
    interleaved = interleaved_columns(problem.weight_descriptor().weights);
    const int pair_bytes = out_type == kFloat32 ? 8 : 4;
    stores_pairs = n % 2 == 0 && (reinterpret_cast<uintptr_t>(out) & pair_bytes - 1) == 0;
  }
};

// mma.sync and wgmma lay out accumulators alike. In each group of four, the first two are
// neighbouring tokens of the quad's first weight row, and the last two are those of its second.
//
// In both store methods, `weight_row` is the warp's first row in the layout's order, and
// `scales_of(token)` returns ScaleBias::for_row of that token of the tile and of the next.
template <int kFragments, int kTokens>
struct Accumulators {
  float values[kFragments][kTokens / 2] = {};

  // This may overwrite the accumulators.
  template <class Scales>
  __device__ __forceinline__ void store(const EpilogueParams& epilogue, int weight_row,
                                        Scales scales_of) {
    const Lane lane(epilogue, weight_row);
    if (!epilogue.stores_pairs) return store_scalars(epilogue, lane, scales_of);
    with_output(epilogue, [&](auto* out) {
      store_pairs<kFragments>(out, epilogue.n, epilogue, lane, scales_of, [](Pairs&) {});
    });
  }

  template <class Out, class Scales>
  __device__ __forceinline__ void store_swiglu(const EpilogueParams& epilogue, int weight_row,
                                               Scales scales_of) const {
    static_assert(kFragments == 2, "one of gate, and one of up");
    auto* const out = static_cast<Out*>(epilogue.out);
    __builtin_assume(__isGlobal(out));
    store_pairs<1>(out, epilogue.n / 2, epilogue, Lane(epilogue, weight_row), scales_of,
                   [params = epilogue.swiglu](Pairs& pairs) {
                     const float2 gate = pairs[0], up = pairs[1];
                     pairs[0] = {swiglu(params, gate.x, up.x), swiglu(params, gate.y, up.y)};
                   });
  }

 private:
  using Pairs = float2[kFragments];
  static constexpr int kMmaTokens = 8;

  // Holds a lane's output columns, with their scales and biases.
  struct Lane {
    int token, columns[kFragments];
    ColumnScaleBias scale_bias[kFragments][2];

    __device__ __forceinline__ Lane(const EpilogueParams& epilogue, int weight_row)
        : token(threadIdx.x % 4 * 2) {
      const FragmentColumns fragments(epilogue.interleaved, weight_row);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        columns[f] = fragments.of(f) + fragment_row(threadIdx.x % kWarpSize / 4, 0);
        scale_bias[f][0] = epilogue.scale_bias.for_column(columns[f]);
        scale_bias[f][1] = epilogue.scale_bias.for_column(columns[f] + 1);
      }
    }
  };

  // Applies scales and bias. `at` is the first of the token's two accumulators in each fragment.
  __device__ __forceinline__ void apply_scale_bias(Pairs& pairs, const Lane& lane, int at,
                                                   float scale) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      pairs[f] = {lane.scale_bias[f][0].apply(values[f][at], scale),
                  lane.scale_bias[f][1].apply(values[f][at + 2], scale)};
    }
  }

  // Applies `transform` to each token's pairs, and stores the first kStored of them.
  template <int kStored, class Out, class Scales, class Transform>
  __device__ __forceinline__ void store_pairs(Out* out, int width, const EpilogueParams& epilogue,
                                              const Lane& lane, Scales scales_of,
                                              Transform transform) const {
    const int rows = epilogue.rows;
    Out* first_outputs[kStored];
    int tokens[kStored];  // These count from the lane's first token to the tile's end.
#pragma unroll
    for (int f = 0; f < kStored; ++f) {
      first_outputs[f] = out + int64_t(epilogue.row + lane.token) * width + lane.columns[f];
      tokens[f] = lane.columns[f] < width ? rows - lane.token : 0;
    }
#pragma unroll
    for (int first = 0; first < kTokens; first += kMmaTokens) {
      // Branching on every token would stop their arithmetic from overlapping.
      if (first % (2 * kMmaTokens) == 0 && first >= rows) break;
      const float2 scales = scales_of(first + lane.token);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Pairs pairs;
        apply_scale_bias(pairs, lane, first / 2 + i, i ? scales.y : scales.x);
        transform(pairs);
#pragma unroll
        for (int f = 0; f < kStored; ++f)
          store_pair_if(first + i < tokens[f], first_outputs[f] + int64_t(width) * (first + i),
                        pairs[f]);
      }
    }
  }

  // This path is rare, so it is written for size. Registers cannot be indexed at run time, so it
  // shifts the accumulators down after each step.
  template <class Scales>
  __device__ __forceinline__ void store_scalars(const EpilogueParams& epilogue, const Lane& lane,
                                                Scales scales_of) {
#pragma unroll 1
    for (int first = 0; first < epilogue.rows; first += kMmaTokens) {
      const float2 scales = scales_of(first + lane.token);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = first + lane.token + i;
        Pairs pairs;
        apply_scale_bias(pairs, lane, i, i ? scales.y : scales.x);
        with_output(epilogue, [&](auto* out) {
          out += int64_t(epilogue.row + token) * epilogue.n;
#pragma unroll
          for (int f = 0; f < kFragments; ++f) {
            const int column = lane.columns[f];
            if (token < epilogue.rows && column < epilogue.n) out[column] = pairs[f].x;
            if (token < epilogue.rows && column + 1 < epilogue.n) out[column + 1] = pairs[f].y;
          }
        });
      }
#pragma unroll
      for (int i = 0; i < kFragments * (kTokens - kMmaTokens) / 2; ++i)
        values[i % kFragments][i / kFragments] = values[i % kFragments][i / kFragments + 4];
    }
  }
};

}  // namespace fp4
