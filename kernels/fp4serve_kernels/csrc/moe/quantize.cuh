// This file quantises floats to NVFP4, with the same bits as _nvfp4/quantizer.py. Two neighbouring
// lanes share a block.
#pragma once

#include "moe/params.cuh"

namespace fp4::moe {

// Holds a vector's codes, and the scale of its block.
struct PackedVector {
  uint32_t codes;
  uint8_t scale;

  __device__ __forceinline__ static PackedVector load(const void* codes, const uint8_t* scales,
                                                      int64_t index) {
    return {__ldg(static_cast<const uint32_t*>(codes) + index), __ldg(scales + index / 2)};
  }

  // A GEMM on the 16-bit tensor cores gets dequantised values, which saves it a kernel.
  __device__ __forceinline__ void store(const Operand& to, int64_t index) const {
    if (!to.scales) {
      static_cast<uint4*>(to.values)[index] = dequantize_word<kBFloat16>(codes, scale);
      return;
    }
    static_cast<uint32_t*>(to.values)[index] = codes;
    if (index % 2 == 0) to.scales[index / 2] = scale;
  }
};

struct Rounded {
  float value;
  uint32_t bits;
};

// Rounds a magnitude to a small float format whose range holds it. Adding a number whose ulp is the
// format's spacing at that magnitude rounds to nearest even, and leaves the significand in the low
// bits.
template <int kMantissaBits, int kMinExponent>
__device__ __forceinline__ Rounded round_to(float magnitude) {
  constexpr int kFloatMantissaBits = 23, kFloatBias = 127, kMinBiased = kFloatBias + kMinExponent;
  const int exponent = max(__float_as_int(magnitude) >> kFloatMantissaBits, kMinBiased);
  const int offset = (exponent + kFloatMantissaBits - kMantissaBits) << kFloatMantissaBits;
  const float sum = __fadd_rn(magnitude, __int_as_float(offset));
  const int significand = __float_as_int(sum) - offset;
  return {sum - __int_as_float(offset),
          uint32_t(((exponent - kMinBiased) << kMantissaBits) + significand)};
}

// Whole warps must call this. It adds the number of clipped blocks to `*clipped`, unless that is
// null.
__device__ __forceinline__ PackedVector quantize(const Floats& values, float global_scale,
                                                 unsigned long long* clipped) {
  constexpr float kMaxCode = 6, kMaxScale = 448, kClippedScale = 464;
  constexpr uint32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000, kNanScale = 0x7F;

  uint32_t amax = 0;  // Magnitudes are compared as bits, where NaN exceeds every number.
#pragma unroll
  for (const float value : values) amax = max(amax, __float_as_uint(value) & kMagnitude);
  amax = max(amax, __shfl_xor_sync(kFullMask, amax, 1));
  const bool finite = amax < kInfinity;

  const float inverse_global_scale = 1 / global_scale;
  const float unrounded_scale = inverse_global_scale * (__uint_as_float(amax) * (1 / kMaxCode));
  if (clipped) {
    const int lanes = __popc(__ballot_sync(kFullMask, finite && unrounded_scale > kClippedScale));
    if (lanes && threadIdx.x % kWarpSize == 0) atomicAdd(clipped, lanes / 2);
  }
  if (!finite) return {0, kNanScale};

  const Rounded scale = round_to<3, -6>(fminf(unrounded_scale, kMaxScale));
  const float factor = scale.bits ? 1 / (scale.value * (1 / inverse_global_scale)) : 0;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const float scaled = values[i] * factor;
    const uint32_t sign = __float_as_uint(scaled) >> 31;
    codes |= (sign << 3 | round_to<1, 0>(fminf(fabsf(scaled), kMaxCode)).bits) << 4 * i;
  }
  return {codes, uint8_t(scale.bits)};
}

}  // namespace fp4::moe
