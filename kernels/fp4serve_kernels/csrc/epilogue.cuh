// From fp32 sums to output: global scales and bias in fp32, then a single rounding.
#pragma once

#include "decode.cuh"
#include "scheduler.cuh"

namespace fp4 {

// What the weights contribute to one output column.
struct ColumnTerms {
  float scale = 0, bias = 0;

  __device__ __forceinline__ void load(const Tile& tile, int column) {
    const Fp4Weights& weights = tile.problem->resident().weights;
    if (column >= weights.n) return;
    scale = __ldg(weights.global_scales + 2 * tile.expert + (column >= weights.split));
    if (weights.bias) bias = __ldg(weights.bias + int64_t(tile.expert) * weights.n + column);
  }

  __device__ __forceinline__ float apply(float sum, float row_scale) const {
    return fmaf(sum * row_scale, scale, bias);
  }
};

__device__ __forceinline__ void store_pair(float* out, float2 pair) {
  *reinterpret_cast<float2*>(out) = pair;
}
__device__ __forceinline__ void store_pair(__half* out, float2 pair) {
  *reinterpret_cast<__half2*>(out) = __float22half2_rn(pair);
}
__device__ __forceinline__ void store_pair(__nv_bfloat16* out, float2 pair) {
  *reinterpret_cast<__nv_bfloat162*>(out) = __float22bfloat162_rn(pair);
}

// One warp's accumulators, as mma.sync and wgmma both lay them out: of each four, the first two
// are neighbouring tokens of the quad's first weight row, and the last two those of its second.
template <int kWarpFragments, int kTokens>
struct Accumulators {
  float sums[kWarpFragments][kTokens / 2] = {};

  // `column` is the output column of the warp's first weight row.
  __device__ __forceinline__ void store(const Tile& tile, int column) const {
    switch (tile.problem->out_type) {
      case kFloat16:
        return store_as<__half>(tile, column);
      case kBFloat16:
        return store_as<__nv_bfloat16>(tile, column);
      case kFloat32:
        return store_as<float>(tile, column);
    }
  }

 private:
  template <class Out>
  __device__ __forceinline__ void store_as(const Tile& tile, int column) const {
    const Problem& problem = *tile.problem;
    const int n = problem.n;
    const bool whole_pairs = column + kWarpFragments * kFragmentRows <= n && n % 2 == 0 &&
                             reinterpret_cast<uintptr_t>(problem.out) % (2 * sizeof(Out)) == 0;
    column += fragment_row(threadIdx.x % kWarpSize / 4, 0);
    if (whole_pairs) {
      for_each_pair<Out>(tile, column, [](Out* out, int, float2 pair) { store_pair(out, pair); });
    } else {
      for_each_pair<Out>(tile, column, [=](Out* out, int at, float2 pair) {
        if (at < n) out[0] = Out(pair.x);
        if (at + 1 < n) out[1] = Out(pair.y);
      });
    }
  }

  template <class Out, class Write>
  __device__ __forceinline__ void for_each_pair(const Tile& tile, int column, Write write) const {
    const Problem& problem = *tile.problem;
    ColumnTerms terms[kWarpFragments][2];
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      terms[f][0].load(tile, column + f * kFragmentRows);
      terms[f][1].load(tile, column + f * kFragmentRows + 1);
    }

    const int first_token = threadIdx.x % 4 * 2;
    const int first_row = tile.row + first_token;
    const int64_t n = problem.n;
    const float common_scale = problem.a_global_scale * kDecodeDeficit;
    const float* const row_scales = problem.row_scales;
    Out* const out = static_cast<Out*>(problem.out) + first_row * n + column;
    __builtin_assume(__isGlobal(out));
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (first_token + token >= tile.rows) break;
      const float scale =
          common_scale * (row_scales ? __ldg(row_scales + first_row + token) : 1.0f);
#pragma unroll
      for (int f = 0; f < kWarpFragments; ++f) {
        write(out + token * n + f * kFragmentRows, column + f * kFragmentRows,
              {terms[f][0].apply(sums[f][at], scale), terms[f][1].apply(sums[f][at + 2], scale)});
      }
    }
  }
};

// Run by the whole grid. Only a lone problem, with its sizes on the device, can leave rows
// uncovered.
__device__ __forceinline__ void zero_rows_from(int row, const Launch& launch) {
  if (row == launch.num_rows) return;
  const Problem& problem = launch.problems()[0];
  const int64_t row_halves = int64_t(problem.n) * (problem.out_type == kFloat32 ? 2 : 1);
  const int64_t first = row * row_halves + blockIdx.x * blockDim.x + threadIdx.x;
  for (int64_t i = first; i < launch.num_rows * row_halves; i += gridDim.x * blockDim.x) {
    static_cast<uint16_t*>(problem.out)[i] = 0;
  }
}

}  // namespace fp4
