// This file defines the parameters that every GEMM kernel takes.
#pragma once

#include "common/weights.cuh"

namespace fp4 {

constexpr int kMaxGroups = 1024;
constexpr int kFewTokens = 8;

// TMA needs rows that are a multiple of 16 bytes apart.
FP4_HOST_DEVICE constexpr int packed_row_bytes(int k) { return round_up(k / 2, 16); }

struct Problem : Fp4Problem {
  // These are the activations in the form that the tensor cores read. They are in scratch memory,
  // unless the caller supplied that form.
  const void* tokens;  // These are 16-bit values, or codes in rows of packed_row_bytes.
  // Codes have these scales, in the 128x4 layout. first_scale_tile says where each group starts.
  const uint8_t* token_scales;
  int first_group;  // Groups and rows are numbered across the whole launch.
  int first_row;
  CUtensorMap tokens_map;  // The maps are filled in only for kernels that ask for them.
  union {
    CUtensorMap token_scales_map;  // This goes with codes.
    CUtensorMap few_tokens_map;    // This goes with 16-bit values. Its boxes have kFewTokens rows.
  };

  __device__ const WeightDescriptor& weight_descriptor() const {
    return *static_cast<const WeightDescriptor*>(descriptor);
  }
};

// The table holds the problems, followed by any group sizes that the host knows. It is passed in
// the kernel's parameters if it fits, which saves a copy. Otherwise it spills to scratch memory.
struct LaunchParams {
  static constexpr int kInlineBytes = 3200;  // This fits 8 problems, or one with 512 experts.

  const char* spilled_table;
  const int* device_sizes;
  int num_problems, num_groups, num_rows;
  alignas(Problem) char inline_table[kInlineBytes];

  __device__ const Problem* problems() const {
    return reinterpret_cast<const Problem*>(spilled_table ? spilled_table : inline_table);
  }

  __device__ const int* group_sizes() const {
    return device_sizes ? device_sizes : reinterpret_cast<const int*>(problems() + num_problems);
  }

  __device__ const Problem& problem_of(int group) const {
    const Problem* all = problems();
    if (__builtin_expect(num_problems == 1, true)) return *all;
    return all[find_range(num_problems, group, [&](int i) { return all[i].first_group; })];
  }
};

}  // namespace fp4
