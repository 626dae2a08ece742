// The runtime hands these types to the scheduler.
#pragma once

#include <array>

#include "global_memory.h"
#include "kernel.h"

namespace ptxsim {

// CUTLASS breaks these rules of the ISA, and works on hardware regardless.
struct Waivers {
  bool tcgen05_fences = false;  // It has no tcgen05.fence at all.
  // Its 256-wide epilogue runs no wait::ld after the last load.
  bool wait_before_dealloc = false;
  bool init_fence = false;     // A pair's barrier for dealloc gets no fence.mbarrier_init.
  bool store_at_exit = false;  // It exits while a TMA store still reads shared memory.
};

constexpr Waivers kCutlass{true, true, true, true};

struct Device {
  uint64_t seed = 0;
  int capability = 100, multiprocessors = 148;
  uint32_t tmem_base = 0;
  Waivers waivers;
  GlobalMemory memory;
};

using Shape = std::array<uint32_t, 3>;

inline uint64_t volume(const Shape& shape) { return uint64_t(shape[0]) * shape[1] * shape[2]; }

// Returns the position of item `index` in `shape`, with x varying fastest.
inline Shape unflatten(uint64_t index, const Shape& shape) {
  return {uint32_t(index % shape[0]), uint32_t(index / shape[0] % shape[1]),
          uint32_t(index / shape[0] / shape[1])};
}

struct Launch {
  Device& device;
  const Kernel& kernel;
  Shape grid, block, cluster;
  size_t dynamic_shared_bytes;
  std::vector<uint8_t> parameters;

  Shape clusters() const {
    return {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
  }
};

// Starts the clusters in order, with one to three running at a time. Throws the first Fault.
void run(Launch& launch);

}  // namespace ptxsim
