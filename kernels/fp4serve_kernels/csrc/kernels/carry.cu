#include <algorithm>
#include <cstring>

#include "host/check.h"
#include "kernels/kernels.h"
#include "ptx/tma.cuh"

namespace fp4 {
namespace {

constexpr int kParcelWords = 1000;  // within the 4 KiB of parameters that every driver allows

struct Parcel {
  uint32_t words[kParcelWords];
};

__global__ void carry_kernel(uint32_t* to, const __grid_constant__ Parcel parcel) {
  to[threadIdx.x] = parcel.words[threadIdx.x];
#if __CUDA_ARCH__ >= 900
  ptx::fence_tensormap_release();
#endif
}

}  // namespace

void carry(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  for (size_t done = 0; done < bytes; done += sizeof(Parcel)) {
    const size_t size = std::min(sizeof(Parcel), bytes - done);
    Parcel parcel{};
    std::memcpy(&parcel, static_cast<const char*>(from) + done, size);
    carry_kernel<<<1, size / 4, 0, stream>>>(static_cast<uint32_t*>(to) + done / 4, parcel);
    check(cudaGetLastError(), "copying a table to the GPU");
  }
}

}  // namespace fp4
