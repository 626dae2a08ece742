// This header declares what the kernel files provide to the host code.
#pragma once

#include <vector>

#include "host/job.h"

namespace fp4 {

struct KernelEntry : Fp4KernelInfo {
  int only_capability;  // This is the only compute capability that it runs on, or 0 for any.
  int box_rows;         // This is the box height of Problem::tokens_map, or 0 if no map is used.

  // `load` loads the kernel onto the current device, and returns max_resident_ctas.
  int (*load)(int multiprocessors);
  void (*run)(const KernelEntry&, const GemmJob&);
  int64_t (*workspace_bytes)(const GemmJob&) = nullptr;
};

// Each library defines this function for itself.
std::vector<KernelEntry> list_kernels();

std::vector<KernelEntry> sm80_blocked_kernels();
std::vector<KernelEntry> sm80_fragments_kernels();
std::vector<KernelEntry> sm100_kernels();

// Copies host bytes to the device in kernel parameters. Unlike a memcpy, that needs no pinned
// buffer that must outlive the call, never blocks, and can be captured in a graph.
void copy_via_params(void* to, const void* from, size_t bytes, cudaStream_t stream);

void repack_weights(const Fp4Weights& weights, const uint8_t* codes, const uint8_t* scales,
                    int first_expert, int count, cudaStream_t stream);

// These two fill Problem::tokens and Problem::token_scales, if those are in scratch memory. The
// first is for the 16-bit tensor cores, and the second for the FP4 ones.
void dequantize_tokens(const GemmJob& job, Fp4Type type);
void swizzle_token_scales(const GemmJob& job);

}  // namespace fp4
