// How a warp of the Blackwell kernel writes 32 by 32 sums, of which each lane has 32 from TMEM.
#pragma once

#include "epilogue.cuh"

namespace fp4::sm100 {

constexpr int kSlice = 32;  // TMEM columns read at once
constexpr int kRun = 8;     // neighbouring outputs written at once

// Finishes and writes the sums of one row from `column` on, as far as N.
template <class Out>
__device__ __forceinline__ void store_run(Out* out, int n, int row, int column, const float* sums,
                                          float row_scale, const ColumnTerms (&terms)[kRun]) {
  alignas(uint4) Out run[kRun];
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    store_pair(run + i,
               {terms[i].apply(sums[i], row_scale), terms[i + 1].apply(sums[i + 1], row_scale)});
  }
  Out* const to = out + int64_t(row) * n + column;
  if (n - column >= kRun && reinterpret_cast<uintptr_t>(to) % sizeof(uint4) == 0) {
#pragma unroll
    for (int i = 0; i < sizeof(run) / sizeof(uint4); ++i)
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(run)[i];
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < n - column) to[i] = run[i];
    }
  }
}

__device__ __forceinline__ void load_run(ColumnTerms (&run)[kRun], const Terms& terms, int column) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) run[i] = terms.of_column(column + i);
}

// TMEM's lanes are tokens, so a thread's sums are neighbours in the output as they come.
class StraightStore {
 public:
  struct Staging {};

  // `first_lane` is the warp's first row of the whole tile's sums.
  __device__ __forceinline__ StraightStore(const Tile& tile, int first_lane, Staging&)
      : tile_(tile), terms_(tile), token_(first_lane + threadIdx.x % kWarpSize) {
    if (token_ < tile.rows) row_scale_ = terms_.of_row(tile.row + token_);
  }

  // Those that hold outputs.
  __device__ __forceinline__ int tmem_columns() const {
    return min(tile_.problem->n - tile_.column, kScaleTileRows);
  }

  template <class Out>
  __device__ __forceinline__ void write(Out* out, int tmem_column, const float (&sums)[kSlice]) {
    if (token_ >= tile_.rows) return;
    const int n = tile_.problem->n;
#pragma unroll
    for (int i = 0; i < kSlice; i += kRun) {
      const int column = tile_.column + tmem_column + i;
      ColumnTerms run[kRun];
      load_run(run, terms_, column);
      store_run(out, n, tile_.row + token_, column, sums + i, row_scale_, run);
    }
  }

 private:
  const Tile& tile_;
  const Terms terms_;
  const int token_;
  float row_scale_ = 0;
};

// TMEM's lanes are output columns, so the sums turn over in shared memory. Each thread then has the
// same run of columns in every eighth token.
class TransposedStore {
 public:
  struct alignas(float4) Staging {
    float sums[kSlice][kWarpSize + 4];  // padded, so that neither direction collides in a bank
  };

  __device__ __forceinline__ TransposedStore(const Tile& tile, int first_lane, Staging& staging)
      : tile_(tile), terms_(tile), staging_(staging), column_(tile.column + first_lane + offset()) {
    load_run(run_, terms_, column_);
  }

  __device__ __forceinline__ int tmem_columns() const { return tile_.rows; }

  template <class Out>
  __device__ __forceinline__ void write(Out* out, int tmem_column, const float (&sums)[kSlice]) {
    const int lane = threadIdx.x % kWarpSize, n = tile_.problem->n;
#pragma unroll
    for (int i = 0; i < kSlice; ++i) staging_.sums[i][lane] = sums[i];
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kSlice; first += kWarpSize / kRunsAcross) {
      const int i = first + lane / kRunsAcross, row = tile_.row + tmem_column + i;
      if (tmem_column + i >= tile_.rows) break;
      const auto* const from = reinterpret_cast<const float4*>(&staging_.sums[i][offset()]);
      const float4 turned[] = {from[0], from[1]};
      store_run(out, n, row, column_, &turned[0].x, terms_.of_row(row), run_);
    }
    __syncwarp();  // the next slice overwrites this one
  }

 private:
  static constexpr int kRunsAcross = kWarpSize / kRun;

  __device__ static int offset() { return threadIdx.x % kRunsAcross * kRun; }

  const Tile& tile_;
  const Terms terms_;
  Staging& staging_;
  const int column_;
  ColumnTerms run_[kRun];
};

}  // namespace fp4::sm100
