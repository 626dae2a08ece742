// Ordering between CTAs, and between launches. For sm_90 and up.
#pragma once

namespace fp4::ptx {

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

}  // namespace fp4::ptx
