// This file implements the part of the CUDA runtime that launches kernels, for one GPU and one host
// thread.
#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "control.h"
#include "fat_binary.h"
#include "fault.h"
#include "launch.h"
#include "tensor_map.h"

namespace ptxsim {
namespace {

constexpr uint32_t kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 232'448;
constexpr uint32_t kSmSharedBytes = kMaxSharedBytes + kSharedStart;
constexpr uint32_t kSmThreads = 2048, kSmCtas = 32;
constexpr uint32_t kMaxParameterBytes = 32'764, kLargestPortableCluster = 8;

// This is thrown for a call that the real runtime would refuse.
struct LaunchError {
  cudaError_t status;
  std::string reason;
};

struct Function {
  std::string_view ptx;
  const char* name;
  std::optional<uint32_t> max_dynamic_bytes;  // This is set if the kernel has opted in.
  std::optional<Kernel> parsed;

  // Parses on first use, since a library may hold kernels for other GPUs.
  const Kernel& kernel() {
    if (ptx.empty()) throw LaunchError{cudaErrorNoKernelImageForDevice, "no PTX for this GPU"};
    if (!parsed) parsed = parse_kernel(ptx, name);
    return *parsed;
  }

  uint32_t static_bytes() { return kernel().dynamic_shared_start - kSharedStart; }

  bool fits(size_t dynamic_bytes) {
    return static_bytes() + dynamic_bytes <= kMaxSharedBytes &&
           dynamic_bytes <= max_dynamic_bytes.value_or(kDefaultSharedBytes - static_bytes());
  }
};

struct Runtime {
  Device device;
  std::map<const void*, Function> functions;  // They are keyed by their host stubs.
  cudaLaunchConfig_t pending_config;          // This configures the <<<>>> being launched.
  cudaError_t last_error = cudaSuccess;
  std::map<cudaError_t, std::string> reports;  // This has the latest report of each status.
};

// Kernels register before this file's own globals would be constructed.
Runtime& runtime() {
  static Runtime instance;
  return instance;
}

cudaError_t report(cudaError_t status, std::string message) {
  // The report is printed because CUTLASS clears the error without passing it on.
  std::fprintf(stderr, "%s\n", message.c_str());
  runtime().reports[status] = std::move(message);
  return runtime().last_error = status;
}

std::string readable(const char* mangled) {
  constexpr size_t kLongest = 160;
  char* const demangled = abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr);
  const std::string name = demangled ? demangled : mangled;
  std::free(demangled);
  return name.size() > kLongest ? name.substr(0, kLongest) + "..." : name;
}

// Runs `work` on the function with this stub, and turns what it throws into an error.
template <class Work>
cudaError_t with_function(const void* stub, Work work) {
  const auto found = runtime().functions.find(stub);
  if (found == runtime().functions.end()) {
    return report(cudaErrorInvalidDeviceFunction, "this is not a kernel");
  }
  const auto in_kernel = [&](const char* kind, const std::string& detail) {
    return text("%s: kernel %s, %s", kind, readable(found->second.name).c_str(), detail.c_str());
  };
  try {
    work(found->second);
    return cudaSuccess;
  } catch (const Fault& fault) {
    return report(cudaErrorLaunchFailure, in_kernel(fault.kind, fault.detail));
  } catch (const LaunchError& refusal) {
    return report(refusal.status, in_kernel("invalid launch", refusal.reason));
  }
}

Shape shape_of(dim3 size) { return {size.x, size.y, size.z}; }

const cudaLaunchAttributeValue* attribute(const cudaLaunchConfig_t& config,
                                          cudaLaunchAttributeID id) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id == id) return &config.attrs[i].val;
  }
  return nullptr;
}

Shape cluster_shape(const cudaLaunchConfig_t& config) {
  const auto* given = attribute(config, cudaLaunchAttributeClusterDimension);
  if (!given) return {1, 1, 1};
  const Shape shape{given->clusterDim.x, given->clusterDim.y, given->clusterDim.z};
  if (!volume(shape) || volume(shape) > kLargestPortableCluster) {
    throw LaunchError{cudaErrorInvalidClusterSize, "the cluster cannot have this shape"};
  }
  return shape;
}

void check_limits(Function& function, const Launch& launch) {
  const Shape &grid = launch.grid, &block = launch.block;
  if (!volume(grid) || grid[0] > INT32_MAX || std::max(grid[1], grid[2]) > UINT16_MAX) {
    throw LaunchError{cudaErrorInvalidConfiguration, "the grid is empty or too large"};
  }
  if (!volume(block) || volume(block) > launch.kernel.max_threads || block[2] > 64) {
    throw LaunchError{cudaErrorInvalidConfiguration, "the block is empty or too large"};
  }
  if (volume(launch.clusters()) * volume(launch.cluster) != volume(grid)) {
    throw LaunchError{cudaErrorInvalidClusterSize, "the cluster does not divide the grid"};
  }
  if (!function.fits(launch.dynamic_shared_bytes)) {
    throw LaunchError{cudaErrorInvalidValue, "more shared memory than the kernel has opted in to"};
  }
  if (launch.kernel.parameter_bytes > kMaxParameterBytes) {
    throw LaunchError{cudaErrorInvalidValue, "the parameters are too large"};
  }
}

void launch(Function& function, const cudaLaunchConfig_t& config, void** arguments) {
  const Kernel& kernel = function.kernel();
  Launch launch{runtime().device,
                kernel,
                shape_of(config.gridDim),
                shape_of(config.blockDim),
                cluster_shape(config),
                config.dynamicSmemBytes,
                std::vector<uint8_t>(kernel.parameter_bytes)};
  check_limits(function, launch);
  for (const auto [offset, bytes] : kernel.parameters) {
    std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  }
  const auto* overlap = attribute(config, cudaLaunchAttributeProgrammaticStreamSerialization);
  launch.device.memory.begin_launch(overlap && overlap->programmaticStreamSerializationAllowed);
  run(launch);
}

// PTX does not say how many registers a kernel needs, so they are no limit here.
int ctas_per_sm(Function& function, uint32_t threads, size_t dynamic_bytes) {
  if (!threads || !function.fits(dynamic_bytes)) return 0;
  const uint32_t shared_bytes = kSharedStart + function.static_bytes() + dynamic_bytes;
  return std::min({kSmCtas, kSmThreads / threads, kSmSharedBytes / shared_bytes});
}

CUresult current_context(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&runtime());
  return CUDA_SUCCESS;
}

CUresult launch_kernel(const CUlaunchConfig* given, CUfunction stub, void** arguments, void**) {
  const cudaLaunchConfig_t config{{given->gridDimX, given->gridDimY, given->gridDimZ},
                                  {given->blockDimX, given->blockDimY, given->blockDimZ},
                                  given->sharedMemBytes,
                                  given->hStream,
                                  reinterpret_cast<cudaLaunchAttribute*>(given->attrs),
                                  given->numAttrs};
  return CUresult(cudaLaunchKernelExC(&config, stub, arguments));
}

}  // namespace
}  // namespace ptxsim

using namespace ptxsim;

extern "C" {

void ptx_configure(uint64_t seed, int32_t capability, int32_t multiprocessors, int32_t tmem_base) {
  runtime().device.capability = capability;
  runtime().device.seed = seed;
  runtime().device.multiprocessors = multiprocessors;
  runtime().device.tmem_base = tmem_base;
}

void ptx_allow(const void* start, uint64_t bytes, int32_t writable) {
  runtime().device.memory.allow(reinterpret_cast<uint64_t>(start), bytes, writable);
}

void ptx_make_stale(const void* start, uint64_t bytes, const void* old) {
  runtime().device.memory.make_stale(reinterpret_cast<uint64_t>(start), bytes, old);
}

void ptx_forget() { runtime().device.memory.forget(); }

void ptx_tolerate_cutlass(int32_t on) { runtime().device.waivers = on ? kCutlass : Waivers{}; }

// nvcc generates calls to the functions below.

void** __cudaRegisterFatBinary(void* wrapper) { return static_cast<void**>(wrapper); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return true; }

// Libraries declare variables that no kernel uses. A kernel that does use one is refused.
void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void** wrapper, const char* stub, char*, const char* name, int, uint3*,
                            uint3*, dim3*, dim3*, int*) {
  runtime().functions[stub] = {find_ptx(wrapper), name};
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  runtime().pending_config = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  const cudaLaunchConfig_t& config = runtime().pending_config;
  *grid = config.gridDim;
  *block = config.blockDim;
  *shared = config.dynamicSmemBytes;
  *static_cast<cudaStream_t*>(stream) = config.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

// The functions below are the runtime's public API.

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  const cudaLaunchConfig_t config{grid, block, shared, stream};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub,
                                void** arguments) {
  return with_function(stub, [&](Function& function) { launch(function, *config, arguments); });
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* stub) {
  *function = static_cast<cudaFunction_t>(const_cast<void*>(stub));
  return cudaSuccess;
}

// This does not parse the kernel, so static shared memory counts against the limit only at launch.
cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute which, int value) {
  return with_function(stub, [&](Function& function) {
    if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return;
    if (uint32_t(value) > kMaxSharedBytes) {
      throw LaunchError{cudaErrorInvalidValue, "more shared memory than an SM has"};
    }
    function.max_dynamic_bytes = value;
  });
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* ctas, const void* stub,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(ctas, stub, threads, shared);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* ctas, const void* stub, int threads,
                                                          size_t shared) {
  return with_function(stub,
                       [&](Function& function) { *ctas = ctas_per_sm(function, threads, shared); });
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* stub,
                                           const cudaLaunchConfig_t* config) {
  return with_function(stub, [&](Function& function) {
    const int groups = runtime().device.multiprocessors / volume(cluster_shape(*config));
    *clusters = groups *
                ctas_per_sm(function, volume(shape_of(config->blockDim)), config->dynamicSmemBytes);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  const std::map<cudaDeviceAttr, int> known = {
      {cudaDevAttrComputeCapabilityMajor, runtime().device.capability / 10},
      {cudaDevAttrComputeCapabilityMinor, runtime().device.capability % 10},
      {cudaDevAttrMultiProcessorCount, runtime().device.multiprocessors},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMaxSharedBytes}};
  if (!known.contains(which)) return report(cudaErrorInvalidValue, "the attribute is not modelled");
  *value = known.at(which);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : report(cudaErrorInvalidDevice, "there is only device 0");
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const std::map<std::string_view, void*> known = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(current_context)},
      {"cuLaunchKernelEx", reinterpret_cast<void*>(launch_kernel)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tensor_map)}};
  const bool found = known.contains(name);
  *function = found ? known.at(name) : nullptr;
  if (result) *result = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// CUTLASS calls this one before CUDA 13.
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}

cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGetLastError() { return std::exchange(runtime().last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaSuccess ? "no error" : runtime().reports[status].c_str();
}

const char* cudaGetErrorName(cudaError_t status) {
  switch (status) {
    case cudaSuccess:
      return "cudaSuccess";
    case cudaErrorInvalidValue:
      return "cudaErrorInvalidValue";
    case cudaErrorInvalidConfiguration:
      return "cudaErrorInvalidConfiguration";
    case cudaErrorInvalidClusterSize:
      return "cudaErrorInvalidClusterSize";
    case cudaErrorLaunchFailure:
      return "cudaErrorLaunchFailure";
    default:
      return "cudaErrorUnknown";
  }
}
}
