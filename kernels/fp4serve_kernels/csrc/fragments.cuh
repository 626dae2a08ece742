// The bits of the kFragments layout, which are arranged so that decoding them takes the fewest
// instructions. With few rows a group, decoding is all that stands between a kernel and the speed
// of memory. Like decode.cuh, it leaves every weight too small by kDecodeDeficit.
//
// Each half of a word of codes holds one code for each of an MMA's four operand registers:
//
//   bit       15  14  13  12  11..9  8..6  5..3  2..0
//   holds     s0  s3  s2  s1  m0     m1    m2    m3       s is a sign, and m a magnitude
//
// bfloat16 wants the sign in bit 15 and the magnitude in bits 8..6, and float16 wants that
// in 11..9.
//
// A scale is recoded with five bits of exponent, which makes subnormals normal, and biased so that
// its byte is the middle of both 16-bit floats. Zero has no such byte, so its codes are cleared.
#pragma once

#include "decode.cuh"
#include "ptx/shared.cuh"

namespace fp4 {

constexpr uint32_t kBothHalves = 0x00010001;

// A code's bits in the low half of a word.
__device__ __forceinline__ uint32_t place_code(uint32_t code, int operand) {
  const int sign_at = 12 + (operand + 3) % 4, magnitude_at = 9 - 3 * operand;
  return code >> 3 << sign_at | (code & 7) << magnitude_at;
}

// Bits 14..7 of the float16 that is kDecodeDeficit times the scale.
__device__ __forceinline__ uint32_t recode_scale(uint32_t e4m3) {
  return bit_cast<uint32_t>(Decoder<kFloat16>::scales(e4m3)) >> 7;
}

// A word of scales is stored turned left by this, which puts two of them where bfloat16 wants them.
constexpr int kScalesTurn = 4;

__device__ __forceinline__ uint32_t turn_left(uint32_t word, int bits) {
  return __funnelshift_l(word, word, bits);
}

// (bits & mask) | fill in one instruction, where the compiler would use two.
__device__ __forceinline__ uint32_t mask_and_fill(uint32_t bits, uint32_t mask, uint32_t fill) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(fill));
  return bits;
}

// The same for (chosen & mask) | (others & ~mask).
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t chosen, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(chosen) : "r"(others), "r"(mask));
  return chosen;
}

// Where a lane's part of a fragment lies in shared memory.
struct FragmentPlace {
  uint32_t codes, scales;

  // `fragment` counts on through the strips.
  __device__ __forceinline__ FragmentPlace(const FragmentChunk* strips, unsigned fragment,
                                           int lane) {
    const FragmentChunk& strip = strips[fragment / kStripFragments];
    codes = ptx::shared_address(strip.codes[fragment % kStripFragments][lane]);
    scales = ptx::shared_address(strip.scales[fragment % kStripFragments][lane / 4]);
  }

  // `fragments` must stay within the strip.
  __device__ __forceinline__ FragmentPlace moved(uint32_t bytes, int fragments) const {
    FragmentPlace other = *this;
    other.codes += bytes + fragments * sizeof(FragmentChunk::codes[0]);
    other.scales += bytes + fragments * sizeof(FragmentChunk::scales[0]);
    return other;
  }
};

// One lane's share of 16 weight rows by 64 k, from a FragmentChunk.
template <Fp4Type kType>
class PackedFragment {
 public:
  __device__ __forceinline__ void load(FragmentPlace place) {
    reinterpret_cast<uint4&>(codes_) = ptx::load_shared<uint4>(place.codes);
    reinterpret_cast<uint2&>(scales_) = ptx::load_shared<uint2>(place.scales);
  }

  // The A operand of the chunk's `step`-th MMA.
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
    constexpr int kDown = 9 - kMagnitudeAt;  // bfloat16 first moves m0, m1 and m2 down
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
    const uint32_t moved =
        step % 2 ? turn_left(word, 24 + kByteAt - kScalesTurn) : word << (kByteAt - kScalesTurn);
    return mask_and_fill(moved, (0xFF << kByteAt) * kBothHalves, kTopOfExponent);
  }

  alignas(16) uint32_t codes_[kChunkSteps];
  alignas(8) uint32_t scales_[kChunkSteps / 2];
};

}  // namespace fp4
