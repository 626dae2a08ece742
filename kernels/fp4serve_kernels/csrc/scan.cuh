// Prefix sums in shared memory. Every launch waits for them, so warps without items do no work.
#pragma once

#include "launch.cuh"
#include "ptx/warp.cuh"

namespace fp4 {

// Of up to kMaxGroups values.
template <class T, int kThreads>
class PrefixSums {
 public:
  // Run by the whole CTA; ends with a barrier.
  template <class Value, class Add>
  __device__ __forceinline__ void fill(int count, Value value_of, Add add) {
    const int lane = threadIdx.x % kWarpSize;
    if (threadIdx.x == 0) sums_[0] = 0;
#pragma unroll 1
    for (int first = ptx::uniform<int>(threadIdx.x); first < count; first += kThreads) {
      const int i = first + lane;
      T sum = i < count ? value_of(i) : 0;
#pragma unroll
      for (int reach = 1; reach < kWarpSize; reach *= 2) {
        const T earlier = __shfl_up_sync(0xFFFFFFFF, sum, reach);
        if (lane >= reach) sum = add(sum, earlier);
      }
      sums_[i + 1] = sum;
      if (lane == kWarpSize - 1) of_runs_[i / kWarpSize] = sum;
    }
    __syncthreads();
    if (count <= kWarpSize) return;
#pragma unroll 1
    for (int i = threadIdx.x + kWarpSize; i < count; i += kThreads) {
      T sum = sums_[i + 1];
#pragma unroll 2
      for (int run = 0; run < i / kWarpSize; ++run) sum = add(sum, of_runs_[run]);
      sums_[i + 1] = sum;
    }
    __syncthreads();
  }

  template <class Value>
  __device__ __forceinline__ void fill(int count, Value value_of) {
    fill(count, value_of, [](T a, T b) { return a + b; });
  }

  // Given the count, it is the total.
  __device__ T before(int i) const { return sums_[i]; }

 private:
  T sums_[kMaxGroups + 1], of_runs_[kMaxGroups / kWarpSize];
};

}  // namespace fp4
