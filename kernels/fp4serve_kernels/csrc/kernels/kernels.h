// What the kernel files offer the host code.
#pragma once

#include <cuda_runtime.h>

#include <vector>

#include "launch.cuh"

namespace fp4 {

struct Variant : Fp4Variant {
  void (*entry)(Launch);
  int threads, shared_bytes;
  int only_capability;  // such as 90, for code that runs on nothing else; otherwise 0
  bool needs_tokens_map;
};

std::vector<Variant> portable_blocked_variants();
std::vector<Variant> portable_fragments_variants();
std::vector<Variant> sm90_variants();

// Copies host bytes to the device in kernel parameters. Unlike a memcpy, that needs no pinned
// buffer that must outlive the call, never blocks, and can be captured in a graph.
void carry(void* to, const void* from, size_t bytes, cudaStream_t stream);

void pack_fragments(const Fp4Weights& weights, const uint8_t* codes, const uint8_t* scales,
                    int first_expert, int count, cudaStream_t stream);

// Fills Problem::tokens for every packed problem. `blocks` is the most that any of them has.
void unpack_tokens(const Launch& launch, Fp4Type type, int64_t blocks, cudaStream_t stream);

}  // namespace fp4
