// The SwiGLU family of activations, which a GEMM's epilogue or a kernel of its own may apply. The
// two must give the same bits. _layers/activation.py has the same.
#pragma once

#include "api.h"

namespace fp4 {

// __expf and __fdividef would take three times the instructions, to keep subnormals that the 1
// drowns.
__device__ __forceinline__ float times_sigmoid(float factor, float x) {
  constexpr float kLog2E = 1.44269504f;
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return factor * sigmoid;
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ __forceinline__ float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ __forceinline__ float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ __forceinline__ float swiglu(const Fp4Swiglu& rule, float gate, float up) {
  gate = at_most(gate, rule.limit);
  up = at_least(at_most(up, rule.limit), -rule.limit);
  return times_sigmoid(gate, rule.alpha * gate) * (up + rule.offset);
}

}  // namespace fp4
