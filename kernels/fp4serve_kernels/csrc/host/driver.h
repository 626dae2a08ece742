// The driver's functions are looked up at run time, so that the library loads without a driver.
#pragma once

#include <cuda.h>

#include <map>
#include <utility>

#include "host/check.h"

namespace fp4::driver {

template <class Function>
Function* find(const std::string& name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name.c_str(), &function, 12000, cudaEnableDefault),
        ("looking up " + name).c_str());
  if (!function) throw std::runtime_error("the driver lacks " + name);
  return reinterpret_cast<Function*>(function);
}

inline auto tensor_map_encoder() {
  static const auto encoder = find<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return encoder;
}

// Returns null on a thread that has not selected a GPU yet.
inline CUcontext current_context() {
  static const auto get_current = find<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context;
  return get_current(&context) == CUDA_SUCCESS ? context : nullptr;
}

// Does what cudaLaunchKernelExC does, but does not look the kernel up on every call. The runtime
// and the driver have the same attribute layout and the same error numbers.
inline cudaError_t launch(const cudaLaunchConfig_t& config, const void* stub, void** arguments) {
  static const auto launch_kernel = find<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  thread_local std::map<std::pair<CUcontext, const void*>, CUfunction> functions;
  CUfunction& function = functions[{current_context(), stub}];
  if (!function) {
    if (const cudaError_t status = cudaGetFuncBySymbol(&function, stub)) return status;
  }
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute));
  const auto& [grid, block, shared_bytes, stream, attributes, count] = config;
  const CUlaunchConfig same{grid.x,
                            grid.y,
                            grid.z,
                            block.x,
                            block.y,
                            block.z,
                            unsigned(shared_bytes),
                            stream,
                            reinterpret_cast<CUlaunchAttribute*>(attributes),
                            count};
  return cudaError_t(launch_kernel(&same, function, arguments, nullptr));
}

}  // namespace fp4::driver
