// This file launches kernels, optionally in clusters or with programmatic dependent launch (PDL).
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
  LaunchConfig(const LaunchConfig&) = delete;  // The object points into itself.

  // Under PDL, the kernel must wait for the previous one before it touches global memory.
  LaunchConfig& pdl(bool enabled) {
    if (enabled) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    return *this;
  }

  // A short kernel between GEMMs uses this, so that no SM has to turn shared memory into L1 and
  // back.
  LaunchConfig& max_shared_carveout(bool enabled) {
    if (enabled) {
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
    }
    return *this;
  }

  template <class... Parameters>
  void launch(const char* action, void (*kernel)(Parameters...), const Parameters&... arguments) {
    void* addresses[] = {const_cast<Parameters*>(&arguments)...};
    check(driver::launch(*this, reinterpret_cast<void*>(kernel), addresses), action);
  }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    return (attributes_[numAttrs++] = {id}).val;
  }

  cudaLaunchAttribute attributes_[3];
};

// The kernels that run on every GPU use PDL only on Hopper, where it has been tested. Each starts
// by calling one of the two device functions below, whose condition must agree with this one.
inline bool use_pdl(int device) { return capability(device) == 90; }

// Waits for the previous launch, and then lets the next one start.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ == 900
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();
#endif
}

// A very short kernel uses this, so that the next one is starting while this one waits.
__device__ __forceinline__ void pdl_trigger_then_wait() {
#if __CUDA_ARCH__ == 900
  ptx::griddepcontrol_launch_dependents();
  ptx::griddepcontrol_wait();
#endif
}

}  // namespace fp4
