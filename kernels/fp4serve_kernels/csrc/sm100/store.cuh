// An epilogue warp of the Blackwell kernel stores 32 by 32 accumulators at a time. Each lane has
// read 32 of them from TMEM.
#pragma once

#include "common/epilogue.cuh"

namespace fp4::sm100 {

constexpr int kSlice = 32;      // A warp reads this many TMEM columns at once.
constexpr int kVectorSize = 8;  // A thread stores this many neighbouring outputs at once.

// Applies scales and bias to a vector of one row's accumulators, and stores the part that is within
// N.
template <class Out>
__device__ __forceinline__ void store_vector(Out* out, int n, int row, int column, const float* acc,
                                             Scale scale, const float (&biases)[kVectorSize]) {
  alignas(uint4) Out vec[kVectorSize];
#pragma unroll
  for (int i = 0; i < kVectorSize; i += 2) {
    store_pair(vec + i, {scale.apply(acc[i], biases[i]), scale.apply(acc[i + 1], biases[i + 1])});
  }
  Out* const to = out + int64_t(row) * n + column;
  if (n - column >= kVectorSize && reinterpret_cast<uintptr_t>(to) % sizeof(uint4) == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(vec) / sizeof(uint4); ++i)
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(vec)[i];
  } else {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (i < n - column) to[i] = vec[i];
    }
  }
}

__device__ __forceinline__ void load_biases(float (&biases)[kVectorSize],
                                            const ScaleBias& scale_bias, int column) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) biases[i] = scale_bias.bias_of(column + i);
}

// Here TMEM's lanes are tokens, so a thread's accumulators are already neighbours in the output.
class DirectStore {
 public:
  struct Staging {};

  // `first_lane` is the warp's first row among the whole tile's accumulators.
  __device__ __forceinline__ DirectStore(const Tile& tile, int first_lane, Staging&)
      : tile_(tile), scale_bias_(tile), token_(first_lane + threadIdx.x % kWarpSize) {
    if (token_ >= tile.rows) return;
    const double row_scale = scale_bias_.row_scale(tile.row + token_);
    first_half_ = scale_bias_.scale_of(row_scale, 0);
    second_half_ = scale_bias_.scale_of(row_scale, 1);
  }

  // Returns how many TMEM columns hold outputs.
  __device__ __forceinline__ int tmem_columns() const {
    return min(tile_.problem->n - tile_.column, kScaleTileRows);
  }

  template <class Out>
  __device__ __forceinline__ void write(Out* out, int tmem_column, const float (&acc)[kSlice]) {
    if (token_ >= tile_.rows) return;
    const int n = tile_.problem->n;
#pragma unroll
    for (int i = 0; i < kSlice; i += kVectorSize) {
      const int column = tile_.column + tmem_column + i;
      const Scale scale = scale_bias_.half_of(column) ? Scale(second_half_) : Scale(first_half_);
      float biases[kVectorSize];
      load_biases(biases, scale_bias_, column);
      store_vector(out, n, tile_.row + token_, column, acc + i, scale, biases);
    }
  }

 private:
  const Tile& tile_;
  const ScaleBias scale_bias_;
  const int token_;
  Scale first_half_{}, second_half_{};
};

// Here TMEM's lanes are output columns, so the accumulators are transposed through shared memory.
// Each thread then has the same vector of columns in every eighth token.
class TransposedStore {
 public:
  struct alignas(float4) Staging {
    float acc[kSlice][kWarpSize + 4];  // The padding avoids bank conflicts both ways.
  };

  __device__ __forceinline__ TransposedStore(const Tile& tile, int first_lane, Staging& staging)
      : tile_(tile),
        scale_bias_(tile),
        staging_(staging),
        column_(tile.column + first_lane + offset()) {
    load_biases(biases_, scale_bias_, column_);
    shared_scale_ = scale_bias_.scale_of(/*row_scale=*/1, scale_bias_.half_of(column_));
  }

  __device__ __forceinline__ int tmem_columns() const { return tile_.rows; }

  template <class Out>
  __device__ __forceinline__ void write(Out* out, int tmem_column, const float (&acc)[kSlice]) {
    const int lane = threadIdx.x % kWarpSize, n = tile_.problem->n;
#pragma unroll
    for (int i = 0; i < kSlice; ++i) staging_.acc[i][lane] = acc[i];
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kSlice; first += kWarpSize / kVectorsPerRow) {
      const int i = first + lane / kVectorsPerRow, row = tile_.row + tmem_column + i;
      if (tmem_column + i >= tile_.rows) break;
      const auto* const from = reinterpret_cast<const float4*>(&staging_.acc[i][offset()]);
      const float4 transposed[] = {from[0], from[1]};
      Scale scale = shared_scale_;
      if (scale_bias_.has_row_scales())
        scale = scale_bias_.scale_of(scale_bias_.row_scale(row), scale_bias_.half_of(column_));
      store_vector(out, n, row, column_, &transposed[0].x, scale, biases_);
    }
    __syncwarp();  // The next slice overwrites this one.
  }

 private:
  static constexpr int kVectorsPerRow = kWarpSize / kVectorSize;

  __device__ static int offset() { return threadIdx.x % kVectorsPerRow * kVectorSize; }

  const Tile& tile_;
  const ScaleBias scale_bias_;
  Staging& staging_;
  const int column_;
  float biases_[kVectorSize];
  Scale shared_scale_;  // This serves every row, unless they have scales of their own.
};

}  // namespace fp4::sm100
