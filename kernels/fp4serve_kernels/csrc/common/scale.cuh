// The global scales of a sum are multiplied together before they meet it, because applying them one
// after another could overflow or underflow on the way. _backends/cpu.py has the CPU's version.
#pragma once

#include <cfloat>

namespace fp4 {

// Holds a product of global scales as `power` times `factor`. The product may be beyond float32's
// range although the scaled sum is within it. Only then is the power not 1, and it moves the sum
// exactly and part of the way to the result, so it leaves the range only if the result does.
struct alignas(float2) Scale {
  float power, factor;

  // Says whether a product that was rounded to this can serve as the factor, with a power of 1.
  __device__ __forceinline__ static bool is_ordinary(float rounded) {
    return fabsf(rounded) >= FLT_MIN && fabsf(rounded) <= FLT_MAX;
  }

  __device__ __forceinline__ static Scale of(double product) {
    constexpr double kLarge = 0x1p100, kSmall = 0x1p-100;
    const float rounded = product;
    if (fabsf(rounded) < FLT_MIN) return {kSmall, float(product * kLarge)};
    if (fabsf(rounded) > FLT_MAX) {
      // An infinite factor would turn a sum of zero into NaN.
      return {kLarge, fmaxf(fminf(product * kSmall, FLT_MAX), -FLT_MAX)};
    }
    return {1, rounded};
  }

  __device__ __forceinline__ float apply(float sum, float bias) const {
    return fmaf(sum * power, factor, bias);
  }
};

}  // namespace fp4
