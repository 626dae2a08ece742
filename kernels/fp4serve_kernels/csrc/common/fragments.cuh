// The bits of the kFragments layout are arranged so that decoding takes the fewest instructions.
// With few rows in a group, decoding is all that keeps a kernel from being memory-bound. As in
// decode.cuh, every decoded weight is too small by the factor kDecodeCompensation.
//
// Each half of a word of codes holds one code for each of an MMA's four operand registers:
//
//   bit       15  14  13  12  11..9  8..6  5..3  2..0
//   holds     s0  s3  s2  s1  m0     m1    m2    m3       s is a sign, and m a magnitude
//
// bfloat16 needs the sign in bit 15 and the magnitude in bits 8..6. float16 needs the magnitude in
// bits 11..9.
//
// A scale is recoded with five bits of exponent, which makes subnormals normal, and biased so that
// its byte is the middle of both 16-bit floats. Zero has no such byte, so its codes are cleared.
#pragma once

#include "common/decode.cuh"
#include "ptx/shared.cuh"

namespace fp4 {

constexpr uint32_t kBothHalves = 0x00010001;

// Returns a code's bits at their places in the low half of a word.
__device__ __forceinline__ uint32_t place_code(uint32_t code, int operand) {
  const int sign_at = 12 + (operand + 3) % 4, magnitude_at = 9 - 3 * operand;
  return code >> 3 << sign_at | (code & 7) << magnitude_at;
}

// Returns bits 14..7 of the float16 that is kDecodeCompensation times the scale.
__device__ __forceinline__ uint32_t recode_scale(uint32_t e4m3) {
  return bit_cast<uint32_t>(Decoder<kFloat16>::scales(e4m3)) >> 7;
}

// A word of scales is stored rotated left by this many bits, which puts two of them where bfloat16
// needs them.
constexpr int kScalesRotation = 4;

__device__ __forceinline__ uint32_t rotate_left(uint32_t word, int bits) {
  return __funnelshift_l(word, word, bits);
}

// Computes (bits & mask) | fill in one instruction, where the compiler would use two.
__device__ __forceinline__ uint32_t mask_and_fill(uint32_t bits, uint32_t mask, uint32_t fill) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(fill));
  return bits;
}

// Computes (chosen & mask) | (others & ~mask) in one instruction.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(chosen) : "r"(others), "r"(mask));
  return chosen;
}

// Holds the shared-memory addresses of a lane's part of a fragment.
struct FragmentAddress {
  uint32_t codes, scales;

  // `fragment` is numbered across consecutive strips.
  __device__ __forceinline__ FragmentAddress(const FragmentChunk* strips, unsigned fragment,
                                             int lane) {
    const FragmentChunk& strip = strips[fragment / kStripFragments];
    codes = ptx::shared_address(strip.codes[fragment % kStripFragments][lane]);
    scales = ptx::shared_address(strip.scales[fragment % kStripFragments][lane / 4]);
  }

  // The result must stay within the strip.
  __device__ __forceinline__ FragmentAddress shifted(uint32_t bytes, int fragments) const {
    FragmentAddress other = *this;
    other.codes += bytes + fragments * sizeof(FragmentChunk::codes[0]);
    other.scales += bytes + fragments * sizeof(FragmentChunk::scales[0]);
    return other;
  }
};

// Holds one lane's part of 16 weight rows by 64 k, loaded from a FragmentChunk.
template <Fp4Type kType>
class PackedFragment {
 public:
  __device__ __forceinline__ void load(FragmentAddress address) {
    reinterpret_cast<uint4&>(codes_) = ptx::load_shared<uint4>(address.codes);
    reinterpret_cast<uint2&>(scales_) = ptx::load_shared<uint2>(address.scales);
  }

  // Produces the A operand of the chunk's `step`-th MMA.
  __device__ __forceinline__ void decode(int step, uint32_t (&operand)[4]) const {
    const auto scales = bit_cast<typename Decoder<kType>::Pair>(decode_scales(step));
    decode_codes(codes_[step], operand);
#pragma unroll
    for (int i = 0; i < 4; ++i) operand[i] = apply_scale(operand[i], scales, i % 2);
  }

 private:
  static constexpr int kMagnitudeAt = kType == kFloat16 ? 9 : 6;
  static constexpr uint32_t kSigns = 0x8000 * kBothHalves;
  static constexpr uint32_t kMagnitudes = (7 << kMagnitudeAt) * kBothHalves;

  __device__ __forceinline__ static void decode_codes(uint32_t word, uint32_t (&pairs)[4]) {
    // One multiplication makes two copies of a code: one has its sign in place, one its magnitude.
    const auto copies = [](uint32_t from, int sign_at, int magnitude_at) {
      const uint32_t code = from & (1 << sign_at | 7 << magnitude_at) * kBothHalves;
      return code * (1 << (15 - sign_at) | 1 << (kMagnitudeAt - magnitude_at));
    };
    constexpr int kDown = 9 - kMagnitudeAt;  // bfloat16 first shifts m0, m1 and m2 down.
    pairs[0] = kDown ? select_bits(0x1FF * kBothHalves, word >> kDown, word) : word;
    pairs[1] = pairs[0] << 3;
    pairs[2] = copies(pairs[0], 13, 3 - kDown);
    pairs[3] = copies(word, 14, 0);
#pragma unroll
    for (uint32_t& pair : pairs) pair &= kSigns | kMagnitudes;
  }

  __device__ __forceinline__ uint32_t decode_scales(int step) const {
    constexpr int kByteAt = kMagnitudeAt - 2;
    constexpr uint32_t kTopOfExponent = kType == kFloat16 ? 0 : 0x7000 * kBothHalves;
    const uint32_t word = scales_[step / 2];
    const uint32_t shifted = step % 2 ? rotate_left(word, 24 + kByteAt - kScalesRotation)
                                      : word << (kByteAt - kScalesRotation);
    return mask_and_fill(shifted, (0xFF << kByteAt) * kBothHalves, kTopOfExponent);
  }

  alignas(16) uint32_t codes_[kChunkSteps];
  alignas(8) uint32_t scales_[kChunkSteps / 2];
};

}  // namespace fp4
