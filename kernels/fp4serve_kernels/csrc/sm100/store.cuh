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
                                             float row_scale,
                                             const ColumnScaleBias (&scale_bias)[kVectorSize]) {
  alignas(uint4) Out vec[kVectorSize];
#pragma unroll
  for (int i = 0; i < kVectorSize; i += 2) {
    store_pair(vec + i, {scale_bias[i].apply(acc[i], row_scale),
                         scale_bias[i + 1].apply(acc[i + 1], row_scale)});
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

__device__ __forceinline__ void load_scale_bias(ColumnScaleBias (&vec)[kVectorSize],
                                                const ScaleBias& scale_bias, int column) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) vec[i] = scale_bias.for_column(column + i);
}

// Here TMEM's lanes are tokens, so a thread's accumulators are already neighbours in the output.
class DirectStore {
 public:
  struct Staging {};

  // `first_lane` is the warp's first row among the whole tile's accumulators.
  __device__ __forceinline__ DirectStore(const Tile& tile, int first_lane, Staging&)
      : tile_(tile), scale_bias_(tile), token_(first_lane + threadIdx.x % kWarpSize) {
    if (token_ < tile.rows) row_scale_ = scale_bias_.for_row(tile.row + token_);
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
      ColumnScaleBias vec[kVectorSize];
      load_scale_bias(vec, scale_bias_, column);
      store_vector(out, n, tile_.row + token_, column, acc + i, row_scale_, vec);
    }
  }

 private:
  const Tile& tile_;
  const ScaleBias scale_bias_;
  const int token_;
  float row_scale_ = 0;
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
    load_scale_bias(scale_bias_vector_, scale_bias_, column_);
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
      store_vector(out, n, row, column_, &transposed[0].x, scale_bias_.for_row(row),
                   scale_bias_vector_);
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
  ColumnScaleBias scale_bias_vector_[kVectorSize];
};

}  // namespace fp4::sm100
