// The SwiGLU activations run either in a GEMM's epilogue or in their own kernel, and both must give
// the same bits. _moe/cpu.py has the CPU's version.
#pragma once

#include "api.h"

namespace fp4 {

// __expf and __fdividef would take three times the instructions, only to preserve subnormals that
// vanish when 1 is added.
__device__ __forceinline__ float times_sigmoid(float factor, float x) {
  constexpr float kLog2E = 1.44269504f;
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return factor * sigmoid;
}

// Unlike fminf and fmaxf, these two propagate NaN.
__device__ __forceinline__ float clamp_max(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ __forceinline__ float clamp_min(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

__device__ __forceinline__ float swiglu(const Fp4Swiglu& params, float gate, float up) {
  gate = clamp_max(gate, params.limit);
  up = clamp_min(clamp_max(up, params.limit), -params.limit);
  return times_sigmoid(gate, params.alpha * gate) * (up + params.offset);
}

}  // namespace fp4
