// These wrap the tensor memory accelerator (TMA), which needs sm_90 or later.
#pragma once

#include <cuda.h>

#include "ptx/mbarrier.cuh"

namespace fp4::ptx {

// Parts of a box that lie outside the tensor arrive as zeros, and still count as bytes.
__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, Mbarrier& barrier, int x,
                                         int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y)
      : "memory");
}

enum L2Policy : uint64_t {
  kEvictNormal = 0x1000'0000'0000'0000,
  kEvictFirst = 0x12F0'0000'0000'0000,
};

// Copies contiguous memory, whose size must be a multiple of 16 bytes.
__device__ __forceinline__ void bulk_load(void* to, const void* from, int bytes, Mbarrier& barrier,
                                          L2Policy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(uint64_t{policy})
      : "memory");
}

// Prefetches into L2.
__device__ __forceinline__ void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads into this CTA's shared memory, and counts the bytes on its leader's barrier. This needs
// sm_100a.
template <int kCtas>
__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map,
                                         LeaderMbarrier<kCtas> barrier, int3 at, L2Policy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::%7"
      ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(barrier.address), "r"(at.x), "r"(at.y), "r"(at.z), "l"(uint64_t{policy}),
      "n"(kCtas)
      : "memory");
}

// A map in global memory may lie where another once did, which the copy engine could still have
// cached. Its writer releases it, and each CTA acquires it before use.
__device__ __forceinline__ void fence_tensormap_release() {
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

__device__ __forceinline__ void fence_tensormap_acquire(const CUtensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

}  // namespace fp4::ptx
