#include "numbers.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cmath>

namespace ptxsim {

double Type::to_float(uint64_t value, int element) const {
  if (bits == 64) return std::bit_cast<double>(value);
  if (bits == 32) return std::bit_cast<float>(uint32_t(value));
  const uint16_t half = value >> 16 * element;
  if (kind == kBFloat) return std::bit_cast<float>(uint32_t(half) << 16);
  return __half2float(__half_raw{half});
}

uint64_t Type::from_float(double value) const {
  if (bits == 64) return std::bit_cast<uint64_t>(value);
  if (bits == 32) return std::bit_cast<uint32_t>(float(value));
  if (kind == kBFloat) return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
  return __half_raw(__float2half_rn(value)).x;
}

float from_e2m1(int code) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code];
}

float from_ue4m3(uint8_t code) {
  constexpr int kBias = 7, kFractionBits = 3, kNan = 0x7F;
  if (code >= kNan) return NAN;
  const int exponent = code >> kFractionBits, fraction = code & 7;
  if (exponent == 0) return std::ldexp(fraction, 1 - kBias - kFractionBits);
  return std::ldexp(8 + fraction, exponent - kBias - kFractionBits);
}

}  // namespace ptxsim
