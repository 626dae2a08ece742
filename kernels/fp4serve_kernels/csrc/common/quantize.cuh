// This file quantises floats to NVFP4, with the same bits as _nvfp4/formats.py. Two neighbouring
// lanes share a block. It includes nothing, because NVRTC compiles it too, and has no headers.
#pragma once

namespace fp4 {

constexpr unsigned kFullMask = 0xFFFFFFFF;
constexpr int kVectorSize = 8;  // Each thread handles this many neighbouring values.

using Floats = float[kVectorSize];

// Holds a vector's codes, and the scale of its block.
struct QuantizedVector {
  unsigned codes;
  unsigned char scale;
  bool is_clipped;  // The block needed a larger scale than e4m3 has.
};

struct Rounded {
  float value;
  unsigned bits;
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
          unsigned(((exponent - kMinBiased) << kMantissaBits) + significand)};
}

// Whole warps must call this.
__device__ __forceinline__ QuantizedVector quantize_vector(const Floats& values,
                                                           float global_scale) {
  constexpr float kMaxCode = 6, kMaxScale = 448, kClippedScale = 464;
  constexpr unsigned kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000, kNanScale = 0x7F;

  unsigned amax = 0;  // Magnitudes are compared as bits, where NaN exceeds every number.
#pragma unroll
  for (const float value : values) amax = max(amax, __float_as_uint(value) & kMagnitude);
  amax = max(amax, __shfl_xor_sync(kFullMask, amax, 1));
  if (amax >= kInfinity) return {0, kNanScale, false};

  const float inverse_global_scale = 1 / global_scale;
  const float unrounded_scale = inverse_global_scale * (__uint_as_float(amax) * (1 / kMaxCode));
  const Rounded scale = round_to<3, -6>(fminf(unrounded_scale, kMaxScale));
  const float factor = scale.bits ? 1 / (scale.value * (1 / inverse_global_scale)) : 0;
  unsigned codes = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const float scaled = values[i] * factor;
    const unsigned sign = __float_as_uint(scaled) >> 31;
    codes |= (sign << 3 | round_to<1, 0>(fminf(fabsf(scaled), kMaxCode)).bits) << 4 * i;
  }
  return {codes, static_cast<unsigned char>(scale.bits), unrounded_scale > kClippedScale};
}

}  // namespace fp4
