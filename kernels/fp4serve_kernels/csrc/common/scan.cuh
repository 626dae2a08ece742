// This file computes prefix sums in shared memory. They delay the start of every launch, so warps
// that have no items skip the work.
#pragma once

#include "common/params.cuh"
#include "ptx/warp.cuh"

namespace fp4 {

// Holds the exclusive prefix sums of up to kMaxGroups values.
template <class T, int kThreads>
class PrefixSums {
 public:
  // The whole CTA must call this. It ends with a barrier.
  template <class Value, class Add>
  __device__ __forceinline__ void fill(int count, Value value_of, Add add) {
    const int lane = threadIdx.x % kWarpSize;
    if (threadIdx.x == 0) sums_[0] = 0;
#pragma unroll 1
    for (int first = ptx::uniform<int>(threadIdx.x); first < count; first += kThreads) {
      const int i = first + lane;
      T sum = i < count ? value_of(i) : 0;
#pragma unroll
      for (int offset = 1; offset < kWarpSize; offset *= 2) {
        const T earlier = __shfl_up_sync(0xFFFFFFFF, sum, offset);
        if (lane >= offset) sum = add(sum, earlier);
      }
      sums_[i + 1] = sum;
      if (lane == kWarpSize - 1) warp_totals_[i / kWarpSize] = sum;
    }
    __syncthreads();
    if (count <= kWarpSize) return;
#pragma unroll 1
    for (int i = threadIdx.x + kWarpSize; i < count; i += kThreads) {
      T sum = sums_[i + 1];
#pragma unroll 2
      for (int warp = 0; warp < i / kWarpSize; ++warp) sum = add(sum, warp_totals_[warp]);
      sums_[i + 1] = sum;
    }
    __syncthreads();
  }

  template <class Value>
  __device__ __forceinline__ void fill(int count, Value value_of) {
    fill(count, value_of, [](T a, T b) { return a + b; });
  }

  // before(count) is the total.
  __device__ T before(int i) const { return sums_[i]; }

 private:
  T sums_[kMaxGroups + 1], warp_totals_[kMaxGroups / kWarpSize];
};

}  // namespace fp4
