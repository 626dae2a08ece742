// This file decodes e2m1 codes and e4m3 scales exactly, to pairs of 16-bit floats.
//
// The bits of a code or scale are placed at the bottom of the wider exponent and the top of the
// mantissa. That keeps subnormals right but leaves the exponent bias wrong. Multiplying the scale
// by a power of two corrects as much of that as the type has room for, and the epilogue corrects
// the rest.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/weights.cuh"

namespace fp4 {

// A decoded code times a decoded scale is the weight divided by this.
constexpr float kDecodeCompensation = 128.0f;

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<const To&>(from);
}

__device__ __forceinline__ uint32_t low_halves(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x5410);
}
__device__ __forceinline__ uint32_t high_halves(uint32_t a, uint32_t b) {
  return __byte_perm(a, b, 0x7632);
}

// `codes` turns nibbles i and i + 4 of a word into pair i. `scales` decodes bytes 0 and 2.
template <Fp4Type kType>
struct Decoder;

template <>
struct Decoder<kFloat16> {
  using Pair = __half2;

  __device__ __forceinline__ static void codes(uint32_t word, uint32_t (&pairs)[4]) {
    constexpr uint32_t kSignAndMagnitude = 0x8E008E00;
    const uint32_t even = word & 0x0F0F0F0F, odd = word & 0xF0F0F0F0;
    pairs[0] = (even << 12 | even << 9) & kSignAndMagnitude;
    pairs[1] = (odd << 8 | odd << 5) & kSignAndMagnitude;
    pairs[2] = (even << 4 | even << 1) & kSignAndMagnitude;
    pairs[3] = (odd | odd >> 3) & kSignAndMagnitude;
  }

  __device__ __forceinline__ static Pair scales(uint32_t word) {
    return __hmul2(bit_cast<Pair>(word << 7 & 0x3F803F80), __float2half2_rn(0x1p15f));
  }
};

template <>
struct Decoder<kBFloat16> {
  using Pair = __nv_bfloat162;

  __device__ __forceinline__ static void codes(uint32_t word, uint32_t (&pairs)[4]) {
    constexpr uint32_t kSignAndMagnitude = 0x81C081C0;
    // One multiplication puts a copy of the nibble under the sign and another under the magnitude.
    constexpr uint32_t kTwoCopies = 1 << 12 | 1 << 6;
#pragma unroll
    for (int i = 0; i < 4; i += 2, word >>= 8) {
      pairs[i] = (word & 0x000F000F) * kTwoCopies & kSignAndMagnitude;
      pairs[i + 1] = (word & 0x00F000F0) * (kTwoCopies >> 4) & kSignAndMagnitude;
    }
  }

  __device__ __forceinline__ static Pair scales(uint32_t word) {
    const Pair exact =
        __hmul2(bit_cast<Pair>(word << 4 & 0x07F007F0), __float2bfloat162_rn(0x1p120f));
    return __hmul2(exact, __float2bfloat162_rn(0x1p119f));
  }
};

// Multiplies both halves of `codes` by one half of `scales`.
template <class Pair>
__device__ __forceinline__ uint32_t apply_scale(uint32_t codes, Pair scales, int half) {
  const auto scale = half ? scales.y : scales.x;
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair>(codes), Pair(scale, scale)));
}

// Returns eight activations in order and at their true magnitude, which both types hold exactly.
// The host cannot check device memory for negative scales, so such a scale turns its row to NaN.
template <Fp4Type kType>
__device__ __forceinline__ uint4 dequantize_word(uint32_t codes, uint32_t scale_byte) {
  using Pair = typename Decoder<kType>::Pair;
  constexpr uint32_t kNanScale = 0x7F, kNanPair = 0x7FFF7FFF;
  const Pair scale =
      scale_byte < kNanScale ? Decoder<kType>::scales(scale_byte) : bit_cast<Pair>(+kNanPair);
  uint32_t pairs[4];
  Decoder<kType>::codes(codes, pairs);
  for (uint32_t& pair : pairs)
    pair =
        apply_scale(apply_scale(pair, scale, 0), Pair(kDecodeCompensation, kDecodeCompensation), 0);
  return {low_halves(pairs[0], pairs[1]), low_halves(pairs[2], pairs[3]),
          high_halves(pairs[0], pairs[1]), high_halves(pairs[2], pairs[3])};
}

}  // namespace fp4
