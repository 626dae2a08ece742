// Host code throws, and the C interface returns the exception's message.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace fp4 {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next launch would report this error as its own.
  throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status) + " (" +
                           cudaGetErrorName(status) + ")");
}

inline void record(void* event, cudaStream_t stream) {
  if (event) check(cudaEventRecord(static_cast<cudaEvent_t>(event), stream), "recording an event");
}

template <class Kernel>
void set_attribute(Kernel* kernel, cudaFuncAttribute which, int value) {
  check(cudaFuncSetAttribute(kernel, which, value), "loading a kernel");
}

}  // namespace fp4
