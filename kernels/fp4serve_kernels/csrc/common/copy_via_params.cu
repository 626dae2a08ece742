// This kernel copies a few kilobytes to device memory from its own parameters.
#include <algorithm>
#include <cstring>

#include "host/check.h"
#include "host/kernels.h"
#include "ptx/tma.cuh"

namespace fp4 {
namespace {

// This fits the 4 KiB of parameters that every driver allows.
constexpr int kPayloadWords = 1000;

struct Payload {
  uint32_t words[kPayloadWords];
};

__global__ void copy_via_params_kernel(uint32_t* to, const __grid_constant__ Payload payload) {
  to[threadIdx.x] = payload.words[threadIdx.x];
#if __CUDA_ARCH__ >= 900
  ptx::fence_tensormap_release();
#endif
}

}  // namespace

void copy_via_params(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  for (size_t done = 0; done < bytes; done += sizeof(Payload)) {
    const size_t size = std::min(sizeof(Payload), bytes - done);
    Payload payload{};
    std::memcpy(&payload, static_cast<const char*>(from) + done, size);
    copy_via_params_kernel<<<1, size / 4, 0, stream>>>(static_cast<uint32_t*>(to) + done / 4,
                                                       payload);
    check(cudaGetLastError(), "copying a table to the GPU");
  }
}

}  // namespace fp4
