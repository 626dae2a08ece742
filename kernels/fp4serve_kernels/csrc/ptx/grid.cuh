// These instructions synchronise CTAs and launches. They need sm_90 or later.
#pragma once

#include <stdint.h>

namespace fp4::ptx {

// These two order global memory across the whole GPU.
__device__ __forceinline__ void store_release(uint64_t* to, uint64_t value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

__device__ __forceinline__ uint64_t load_acquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

// Every thread of a cluster of kCtas must call this. It returns once all of them are running, and
// orders no memory.
template <int kCtas>
__device__ __forceinline__ void cluster_sync_relaxed() {
  if constexpr (kCtas > 1) asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;");
}

// Every thread of a cluster of kCtas must call this. It releases and acquires, so it publishes
// ordinary writes as well as new barriers.
template <int kCtas>
__device__ __forceinline__ void cluster_sync() {
  if constexpr (kCtas == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
  }
}

// Lets the next launch start before this one has finished, if it uses programmatic dependent launch
// (PDL).
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Returns once the previous launch's writes are visible.
__device__ __forceinline__ void griddepcontrol_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Waits at a named barrier for `threads` threads, in whole warps. __syncthreads uses barrier 0.
__device__ __forceinline__ void bar_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace fp4::ptx
