// Floats to NVFP4, with the same bits as quantizer.py. Two neighbouring lanes share a block.
#pragma once

#include "moe/layer.cuh"

namespace fp4::moe {

// A piece's codes, and its block's scale.
struct PackedPiece {
  uint32_t codes;
  uint8_t scale;

  __device__ __forceinline__ static PackedPiece load(const void* codes, const uint8_t* scales,
                                                     int64_t index) {
    return {__ldg(static_cast<const uint32_t*>(codes) + index), __ldg(scales + index / 2)};
  }

  // A GEMM on 16-bit tensor cores is given the values, which spares it a kernel to unpack them.
  __device__ __forceinline__ void store(const Operand& to, int64_t index) const {
    if (!to.scales) {
      static_cast<uint4*>(to.values)[index] = unpack_word<kBFloat16>(codes, scale);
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

// To a small float format, for a magnitude within its range. Adding a number whose last place is
// the format's spacing there rounds to nearest even, and leaves the significand in the low bits.
template <int kMantissaBits, int kLeastExponent>
__device__ __forceinline__ Rounded round_to(float magnitude) {
  constexpr int kFloatMantissaBits = 23, kFloatBias = 127, kLeast = kFloatBias + kLeastExponent;
  const int exponent = max(__float_as_int(magnitude) >> kFloatMantissaBits, kLeast);
  const int offset = (exponent + kFloatMantissaBits - kMantissaBits) << kFloatMantissaBits;
  const float sum = __fadd_rn(magnitude, __int_as_float(offset));
  const int significand = __float_as_int(sum) - offset;
  return {sum - __int_as_float(offset),
          uint32_t(((exponent - kLeast) << kMantissaBits) + significand)};
}

// Run by whole warps. It adds the blocks that it clips to `*clipped`, unless that is null.
__device__ __forceinline__ PackedPiece quantize(const Floats& values, float global_scale,
                                                unsigned long long* clipped) {
  constexpr float kMaxCode = 6, kMaxScale = 448, kClippedScale = 464;
  constexpr uint32_t kMagnitude = 0x7FFFFFFF, kInfinity = 0x7F800000, kNanScale = 0x7F;

  uint32_t largest = 0;  // as bits, where a NaN is larger than any number
#pragma unroll
  for (const float value : values) largest = max(largest, __float_as_uint(value) & kMagnitude);
  largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
  const bool finite = largest < kInfinity;

  const float gain = 1 / global_scale;
  const float wanted = gain * (__uint_as_float(largest) * (1 / kMaxCode));
  if (clipped) {
    const int lanes = __popc(__ballot_sync(kWholeWarp, finite && wanted > kClippedScale));
    if (lanes && threadIdx.x % kWarpSize == 0) atomicAdd(clipped, lanes / 2);
  }
  if (!finite) return {0, kNanScale};

  const Rounded scale = round_to<3, -6>(fminf(wanted, kMaxScale));
  const float factor = scale.bits ? 1 / (scale.value * (1 / gain)) : 0;
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    const float scaled = values[i] * factor;
    const uint32_t sign = __float_as_uint(scaled) >> 31;
    codes |= (sign << 3 | round_to<1, 0>(fminf(fabsf(scaled), kMaxCode)).bits) << 4 * i;
  }
  return {codes, uint8_t(scale.bits)};
}

}  // namespace fp4::moe
