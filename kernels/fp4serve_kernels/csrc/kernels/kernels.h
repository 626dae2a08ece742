// What the kernel files offer the host code.
#pragma once

#include <vector>

#include "host/job.h"

namespace fp4 {

struct Variant : Fp4Variant {
  int only_capability;  // such as 90, for code that runs on nothing else; otherwise 0
  int box_rows;         // of one copy through Problem::tokens_map; 0 if it needs no maps

  int (*load)(int multiprocessors);  // onto the current device; returns Fp4Variant::workers
  void (*start)(const Variant&, const Job&);
  int64_t (*workspace_bytes)(const Job&) = nullptr;
};

// Each library defines its own.
std::vector<Variant> list_variants();

std::vector<Variant> portable_blocked_variants();
std::vector<Variant> portable_fragments_variants();
std::vector<Variant> sm100_variants();

// Copies host bytes to the device in kernel parameters. Unlike a memcpy, that needs no pinned
// buffer that must outlive the call, never blocks, and can be captured in a graph.
void carry(void* to, const void* from, size_t bytes, cudaStream_t stream);

void pack_fragments(const Fp4Weights& weights, const uint8_t* codes, const uint8_t* scales,
                    int first_expert, int count, cudaStream_t stream);

// These fill Problem::tokens and Problem::token_scales, where they lie in scratch memory.
void unpack_tokens(const Job& job, Fp4Type type);  // for 16-bit tensor cores
void arrange_tokens(const Job& job);               // for FP4 ones

}  // namespace fp4
