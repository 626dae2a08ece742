// Launching a kernel, perhaps in clusters, and perhaps before the one ahead of it has ended.
#pragma once

#include "api.h"
#include "host/device.h"
#include "ptx/grid.cuh"

namespace fp4 {

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(dim3 ctas, int threads, size_t shared_bytes, cudaStream_t stream,
               unsigned cluster_ctas = 1)
      : cudaLaunchConfig_t{ctas, dim3(threads), shared_bytes, stream, attributes_} {
    if (cluster_ctas > 1)
      add(cudaLaunchAttributeClusterDimension).clusterDim = {cluster_ctas, 1, 1};
  }
  LaunchConfig(const LaunchConfig&) = delete;  // it points into itself

  // The kernel then has to wait for the one ahead before it touches global memory.
  LaunchConfig& early(bool wanted) {
    if (wanted) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    return *this;
  }

  // For a short kernel between GEMMs, so that no SM has to turn shared memory into L1 and back.
  LaunchConfig& keeping_shared_memory(bool wanted) {
    if (wanted) {
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
    }
    return *this;
  }

  template <class... Parameters>
  void launch(const char* doing, void (*kernel)(Parameters...), const Parameters&... arguments) {
    void* addresses[] = {const_cast<Parameters*>(&arguments)...};
    check(driver::launch(*this, reinterpret_cast<void*>(kernel), addresses), doing);
  }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    return (attributes_[numAttrs++] = {id}).val;
  }

  cudaLaunchAttribute attributes_[3];
};

// Kernels that run on every GPU start early only on Hopper, where that has been tested. These three
// must agree: one of the last two is what such a kernel does first.
inline bool overlaps_launches(const Fp4Call& call) { return capability(call.device) == 90; }

__device__ __forceinline__ void follow_launch() {
#if __CUDA_ARCH__ == 900
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
#endif
}

// For a kernel so short that the next should be under way before this one has waited.
__device__ __forceinline__ void follow_launch_closely() {
#if __CUDA_ARCH__ == 900
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
#endif
}

}  // namespace fp4
