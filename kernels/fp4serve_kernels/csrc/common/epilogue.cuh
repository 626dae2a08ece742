// The epilogue applies global scales and bias to the accumulators in fp32, and then rounds once.
#pragma once

#include <type_traits>

#include "common/decode.cuh"
#include "common/scale.cuh"
#include "common/tile_scheduler.cuh"

namespace fp4 {

// Looks up the scales and biases of a tile's rows and columns. The constructor starts the loads
// that every lookup needs.
class ScaleBias {
 public:
  // `compensation` corrects accumulators that are too small by a power of two.
  __device__ __forceinline__ explicit ScaleBias(const Tile& tile, float compensation = 1)
      : row_scales_(tile.problem->row_scales),
        a_global_scale_(tile.problem->a_global_scale),
        compensation_(compensation) {
    const Fp4Weights& weights = tile.problem->weight_descriptor().weights;
    n_ = weights.n;
    split_ = weights.split;
    if (weights.global_scales)
      halves_ = __ldg(reinterpret_cast<const float2*>(weights.global_scales) + tile.expert);
    if (weights.bias) bias_ = weights.bias + int64_t(tile.expert) * n_;
  }

  // Says which of the expert's two global scales a column has. So do the rest of its 16 columns.
  __device__ __forceinline__ int half_of(int column) const { return column >= split_; }

  __device__ __forceinline__ bool has_row_scales() const { return row_scales_; }

  __device__ __forceinline__ double row_scale(int row) const {
    return row_scales_ ? __ldg(row_scales_ + row) : 1;
  }

  // Only the last multiplication rounds, so a scale gives the same bits from the host as from a
  // row.
  __device__ __forceinline__ double product(double row_scale, int half) const {
    return double(a_global_scale_) * compensation_ * (half ? halves_.y : halves_.x) * row_scale;
  }

  // If this is an ordinary float, it is the rounded product for a row with no scale of its own.
  __device__ __forceinline__ float shared_factor(int half) const {
    return a_global_scale_ * compensation_ * (half ? halves_.y : halves_.x);
  }

  __device__ __forceinline__ Scale scale_of(double row_scale, int half) const {
    return Scale::of(product(row_scale, half));
  }

  __device__ __forceinline__ float bias_of(int column) const {
    return bias_ && column < n_ ? __ldg(bias_ + column) : 0.0f;
  }

 private:
  const double* row_scales_;
  const float* bias_ = nullptr;
  float a_global_scale_, compensation_;
  float2 halves_{1, 1};
  int n_, split_;
};

// Calls `use` with the output of a Problem or an EpilogueParams, as a pointer to its element type.
template <class Owner, class Use>
__device__ __forceinline__ void with_output(const Owner& problem, Use use) {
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

// Rounding comes first, so that the compiler predicates the store instead of branching.
template <class Out>
__device__ __forceinline__ void store_pair_if(bool predicate, Out* out, float2 pair) {
  using Bits = std::conditional_t<sizeof(Out) == 2, uint32_t, uint2>;
  Bits rounded;
  store_pair(reinterpret_cast<Out*>(&rounded), pair);
  if (predicate) *reinterpret_cast<Bits*>(out) = rounded;
}

// The whole grid must call this. Only a single problem whose group sizes are on the device can
// leave rows uncovered.
__device__ __forceinline__ void zero_rows_from(int row, const LaunchParams& launch) {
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
