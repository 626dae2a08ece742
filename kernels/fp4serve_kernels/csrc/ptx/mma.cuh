// This wraps the warp-level tensor-core instruction, which needs sm_80 or later.
#pragma once

#include "api.h"

namespace fp4::ptx {

#define FP4_MMA(TYPE)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d[16 x 8] += a[16 x 16] b[16 x 8]
template <Fp4Type kType>
__device__ __forceinline__ void mma_m16n8k16(float* d, const uint32_t (&a)[4], const uint32_t* b) {
  if constexpr (kType == kFloat16) {
    FP4_MMA("f16");
  } else {
    FP4_MMA("bf16");
  }
}

#undef FP4_MMA

}  // namespace fp4::ptx
