// An mbarrier lives in shared memory, and counts arrivals and bytes. It needs sm_90 or later.
#pragma once

#include "ptx/shared.cuh"

namespace fp4::ptx {

class Mbarrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ __forceinline__ void arrive_expect_tx(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Returns once the phase of this parity is over. On a new barrier, parity 1 passes at once.
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "retry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// Refers to an Mbarrier in the first CTA of a cluster of kCtas. Any CTA of the cluster can signal
// it.
template <int kCtas>
struct LeaderMbarrier {
  uint32_t address;

  __device__ __forceinline__ explicit LeaderMbarrier(Mbarrier& twin)
      : address(shared_address(&twin)) {
    if constexpr (kCtas > 1) asm("mapa.shared::cluster.u32 %0, %0, 0;" : "+r"(address));
  }

  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ __forceinline__ void arrive_expect_tx(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(address),
                 "r"(bytes)
                 : "memory");
  }
};

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

}  // namespace fp4::ptx
