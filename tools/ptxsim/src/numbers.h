// This file models PTX's types, and the number formats behind them.
#pragma once

#include <cstdint>

namespace ptxsim {

struct Type {
  enum Kind : uint8_t { kUnsigned, kSigned, kFloat, kBFloat };

  Kind kind;
  uint8_t bits;       // This is the width of one element. A predicate has one bit.
  uint8_t count = 1;  // f16x2 and bf16x2 pack two elements.

  bool is_float() const { return kind >= kFloat; }
  int bytes() const { return bits * count / 8; }

  // Registers hold 64 bits. This keeps the type's own bits, and sign- or zero-extends them.
  uint64_t extend(uint64_t value) const {
    const int spare = 64 - bits * count;
    return kind == kSigned ? int64_t(value << spare) >> spare : value << spare >> spare;
  }

  bool less(uint64_t a, uint64_t b) const {
    return kind == kSigned ? int64_t(a) < int64_t(b) : a < b;
  }

  // For a float type, these read one element of a register, and round a value to nearest even.
  double to_float(uint64_t value, int element = 0) const;
  uint64_t from_float(double value) const;
};

float from_e2m1(int code);

// Decodes a block scale, which is e4m3 with no sign. The ISA does not define codes with bit 7 set,
// so they give NaN.
float from_ue4m3(uint8_t code);

constexpr uint64_t round_up(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

}  // namespace ptxsim
