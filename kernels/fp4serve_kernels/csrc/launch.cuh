// The argument that every GEMM kernel takes.
#pragma once

#include "weights.cuh"

namespace fp4 {

constexpr int kMaxGroups = 1024;
constexpr int kFewTokens = 8;

// TMA needs rows that are a multiple of 16 bytes apart.
FP4_HOST_DEVICE constexpr int packed_row_bytes(int k) { return round_up(k / 2, 16); }

struct Problem : Fp4Problem {
  // The activations as the tensor cores read them: in scratch memory, unless they came that way.
  const void* tokens;           // 16-bit values, or codes in rows of packed_row_bytes
  const uint8_t* token_scales;  // beside codes: in the 128x4 layout, placed by first_scale_tile
  int first_group;              // groups and rows are numbered through the whole launch
  int first_row;
  CUtensorMap tokens_map;  // maps are only for kernels that ask for them
  union {
    CUtensorMap token_scales_map;  // beside codes
    CUtensorMap few_tokens_map;    // beside 16-bit values: the same, in boxes of kFewTokens rows
  };

  __device__ const WeightDescriptor& resident() const {
    return *static_cast<const WeightDescriptor*>(descriptor);
  }
};

// The table holds the problems, then the group sizes that the host knows. It travels in the
// kernel's parameters if it fits, which spares a copy, and through scratch memory otherwise.
struct Launch {
  static constexpr int kInlineBytes = 3200;  // 8 problems, or one with 512 experts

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
