// Tests control the interpreter through these functions. Everything else goes through the CUDA
// runtime's API.
#pragma once

#include <stdint.h>

#pragma GCC visibility push(default)
extern "C" {

// The seed picks the schedule: with the same inputs, the same seed gives the same run.
// `capability` is 90 for an H100, or 100 for a B200.
// `tmem_base`, a multiple of 32, is the column that a CTA's first allocation gets, even if it asks
// for all 512, so that a kernel cannot get away with assuming zero.
void ptx_configure(uint64_t seed, int32_t capability, int32_t multiprocessors, int32_t tmem_base);

// Lets kernels touch this host memory as global memory. Ranges may overlap or repeat.
void ptx_allow(const void* start, uint64_t bytes, int32_t writable);

// Models a previous launch that is still writing this memory. A launch that uses programmatic
// dependent launch (PDL) reads `old` there until the thread has run griddepcontrol.wait.
void ptx_make_stale(const void* start, uint64_t bytes, const void* old);

// Drops all ranges.
void ptx_forget(void);

// Waives the few rules of the ISA that CUTLASS breaks, and no others. They are listed in `Waivers`.
void ptx_tolerate_cutlass(int32_t on);
}
#pragma GCC visibility pop
