// From fp32 sums to output: global scales and bias in fp32, then a single rounding.
#pragma once

#include "decode.cuh"
#include "scheduler.cuh"

namespace fp4 {

// What the weights contribute to one output column.
struct ColumnTerms {
  float scale, bias;

  __device__ __forceinline__ float apply(float sum, float row_scale) const {
    return fmaf(sum * row_scale, scale, bias);
  }
};

// The terms of a tile's rows and columns. Making one starts the loads that they all need.
class Terms {
 public:
  // `boost` mends sums that are too small by a power of two.
  __device__ __forceinline__ explicit Terms(const Tile& tile, float boost = 1)
      : row_scales_(tile.problem->row_scales), common_scale_(tile.problem->a_global_scale * boost) {
    const Fp4Weights& weights = tile.problem->resident().weights;
    n_ = weights.n, split_ = weights.split;
    if (weights.global_scales)
      halves_ = __ldg(reinterpret_cast<const float2*>(weights.global_scales) + tile.expert);
    if (weights.bias) bias_ = weights.bias + int64_t(tile.expert) * n_;
  }

  __device__ __forceinline__ float of_row(int row) const {
    return common_scale_ * (row_scales_ ? __ldg(row_scales_ + row) : 1.0f);
  }

  __device__ __forceinline__ ColumnTerms of_column(int column) const {
    return {column < split_ ? halves_.x : halves_.y,
            bias_ && column < n_ ? __ldg(bias_ + column) : 0.0f};
  }

 private:
  const float *row_scales_, *bias_ = nullptr;
  float common_scale_;
  float2 halves_{1, 1};
  int n_, split_;
};

// Calls `use` with the problem's output, as a pointer of its type.
template <class Use>
__device__ __forceinline__ void with_output(const Problem& problem, Use use) {
  void* const out = problem.out;
  __builtin_assume(__isGlobal(out));
  if (problem.out_type == kFloat16) return use(static_cast<__half*>(out));
  if (problem.out_type == kBFloat16) return use(static_cast<__nv_bfloat16*>(out));
  use(static_cast<float*>(out));
}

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
    with_output(*tile.problem, [&](auto* out) { store_to(out, tile, column); });
  }

 private:
  template <class Out>
  __device__ __forceinline__ void store_to(Out* out, const Tile& tile, int column) const {
    const int n = tile.problem->n;
    const bool whole_pairs = column + kWarpFragments * kFragmentRows <= n && n % 2 == 0 &&
                             reinterpret_cast<uintptr_t>(out) % (2 * sizeof(Out)) == 0;
    column += fragment_row(threadIdx.x % kWarpSize / 4, 0);
    if (whole_pairs) {
      for_each_pair(out, tile, column, [](Out* to, int, float2 pair) { store_pair(to, pair); });
    } else {
      for_each_pair(out, tile, column, [=](Out* to, int at, float2 pair) {
        if (at < n) to[0] = Out(pair.x);
        if (at + 1 < n) to[1] = Out(pair.y);
      });
    }
  }

  template <class Out, class Write>
  __device__ __forceinline__ void for_each_pair(Out* out, const Tile& tile, int column,
                                                Write write) const {
    const Terms terms(tile, kDecodeDeficit);
    ColumnTerms pairs[kWarpFragments][2];
#pragma unroll
    for (int f = 0; f < kWarpFragments; ++f) {
      pairs[f][0] = terms.of_column(column + f * kFragmentRows);
      pairs[f][1] = terms.of_column(column + f * kFragmentRows + 1);
    }

    const int first_token = threadIdx.x % 4 * 2;
    const int first_row = tile.row + first_token;
    const int64_t n = tile.problem->n;
    out += first_row * n + column;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (first_token + token >= tile.rows) break;
      const float scale = terms.of_row(first_row + token);
#pragma unroll
      for (int f = 0; f < kWarpFragments; ++f) {
        write(out + token * n + f * kFragmentRows, column + f * kFragmentRows,
              {pairs[f][0].apply(sums[f][at], scale), pairs[f][1].apply(sums[f][at + 2], scale)});
      }
    }
  }
};

// Run by the whole grid. Only a lone problem, with its sizes on the device, can leave rows
// uncovered.
__device__ __forceinline__ void zero_rows_from(int row, const Launch& launch) {
  if (row == launch.num_rows) return;
  const Problem& problem = launch.problems()[0];
  if (problem.skips_uncovered) return;
  const int64_t row_halves = int64_t(problem.n) * (problem.out_type == kFloat32 ? 2 : 1);
  const int64_t first = row * row_halves + blockIdx.x * blockDim.x + threadIdx.x;
  for (int64_t i = first; i < launch.num_rows * row_halves; i += gridDim.x * blockDim.x) {
    static_cast<uint16_t*>(problem.out)[i] = 0;
  }
}

}  // namespace fp4
