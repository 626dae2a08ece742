// These functions select a GPU and query it.
#pragma once

#include <map>
#include <utility>

#include "host/driver.h"

namespace fp4 {

// The device is nearly always selected already, and checking that is faster than selecting it.
inline void select_device(int device) {
  thread_local std::pair<int, CUcontext> last{-1, nullptr};
  if (last == std::pair(device, driver::current_context())) return;
  check(cudaSetDevice(device), "selecting the GPU");
  last = {device, driver::current_context()};
}

// Runs the body of a C interface function on `device`, and turns an exception into its message.
template <class Work>
const char* on_device(int device, Work work) {
  thread_local std::string message;
  try {
    select_device(device);
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

inline int attribute(cudaDeviceAttr which, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
  return value;
}

// Returns 90 for Hopper, and 100 for a B200.
inline int capability(int device) {
  thread_local std::map<int, int> known;
  int& value = known[device];
  if (!value) {
    value = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
            attribute(cudaDevAttrComputeCapabilityMinor, device);
  }
  return value;
}

}  // namespace fp4
