// Ordering between CTAs, and between launches. For sm_90 and up.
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

// Run by every thread of a cluster of kCtas; returns once all are running. It orders no memory.
template <int kCtas>
__device__ __forceinline__ void await_cluster() {
  if constexpr (kCtas > 1) asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;");
}

// Run by every thread of a cluster of kCtas. It releases and acquires, so it publishes ordinary
// writes as well as new barriers.
template <int kCtas>
__device__ __forceinline__ void sync_cluster() {
  if constexpr (kCtas == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
  }
}

// Lets the next launch, if it asked to, start before this one has finished.
__device__ __forceinline__ void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;");
}

// Returns once the writes of the launch before can be read.
__device__ __forceinline__ void griddepcontrol_wait() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// One of a CTA's numbered barriers, for `threads` of its threads in whole warps. Number 0 is that
// of __syncthreads.
__device__ __forceinline__ void bar_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace fp4::ptx
