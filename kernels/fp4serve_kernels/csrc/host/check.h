// Host code throws; api.cu turns the exception into the message that the C interface returns.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace fp4 {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error as its own
  throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(status) + " (" +
                           cudaGetErrorName(status) + ")");
}

}  // namespace fp4
