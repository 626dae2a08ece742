// This file decodes the bitwise instructions.
#include <bit>

#include "operands.h"

namespace ptxsim {
namespace {

template <class Operation>
Action bitwise(Statement& s) {
  return binary(s, integer_type(s), Operation());
}

Action invert(Statement& s) { return unary(s, integer_type(s), std::bit_not()); }

// Each bit of the table is the result for one combination of the three inputs.
Action look_up(Statement& s) {
  s.require({"b32"});
  const Slot d = s.value(), a = s.value(), b = s.value(), c = s.value();
  const uint8_t table = s.immediate();
  return [=](Thread& t) {
    Bits result = 0;
    for (int i = 0; i < 8; ++i) {
      if (table >> i & 1)
        result |= (i & 4 ? t[a] : ~t[a]) & (i & 2 ? t[b] : ~t[b]) & (i & 1 ? t[c] : ~t[c]);
    }
    t[d] = result;
  };
}

Action funnel_shift(Statement& s) {
  s.require({"l", "wrap", "b32"});
  const Slot d = s.value(), low = s.value(), high = s.value(), amount = s.value();
  return [=](Thread& t) { t[d] = (t[high] << 32 | t.u32(low)) << t[amount] % 32 >> 32; };
}

Action count_bits(Statement& s) {
  return unary(s, integer_type(s), [](Bits a) { return std::popcount(a); });
}

// The amount is always 32 bits wide, and may exceed the type's width.
template <bool kLeft>
Action shift(Statement& s) {
  const Type type = integer_type(s);
  const Slot d = s.value(), a = s.value(), b = s.value();
  return [=](Thread& t) {
    const Bits value = type.extend(t[a]);
    const uint32_t amount = t.u32(b);
    if (!kLeft && type.kind == Type::kSigned) {
      t[d] = int64_t(value) >> std::min(amount, 63u);
    } else {
      t[d] = amount > 63 ? 0 : kLeft ? value << amount : value >> amount;
    }
  };
}

Action reverse_bits(Statement& s) {
  const Type type = integer_type(s);
  return unary(s, type, [=](Bits a) {
    Bits result = 0;
    for (int i = 0; i < type.bits; ++i) result = result << 1 | (a >> i & 1);
    return result;
  });
}

Action find_top_bit(Statement& s) {
  s.require({"shiftamt", "u32"});
  return unary(s, {Type::kUnsigned, 32}, [](uint32_t a) { return a ? std::countl_zero(a) : -1; });
}

Action extract_bits(Statement& s) {
  const Type type = integer_type(s);
  if (type.kind == Type::kSigned) s.refuse("a signed field");
  const Slot d = s.value(), a = s.value(), start = s.value(), length = s.value();
  return [=](Thread& t) {
    const uint8_t first = t[start], count = t[length];
    const Bits rest = first < 64 ? type.extend(t[a]) >> first : 0;
    t[d] = count < 64 ? rest & ((1ull << count) - 1) : rest;
  };
}

Action insert_bits(Statement& s) {
  integer_type(s);
  const Slot d = s.value(), field = s.value(), rest = s.value(), start = s.value(),
             length = s.value();
  return [=](Thread& t) {
    const uint8_t first = t[start], count = t[length];
    const Bits mask = first > 63 ? 0 : (count > 63 ? ~0ull : (1ull << count) - 1) << first;
    t[d] = (t[rest] & ~mask) | (t[field] << first % 64 & mask);
  };
}

// Each nibble of the selector picks one of eight bytes; its top bit spreads that byte's sign.
Action permute(Statement& s) {
  s.require({"b32"});
  const Slot d = s.value(), a = s.value(), b = s.value(), selector = s.value();
  return [=](Thread& t) {
    const Bits bytes = t[b] << 32 | t.u32(a);
    uint32_t result = 0;
    for (int i = 0; i < 4; ++i) {
      const int nibble = t[selector] >> 4 * i & 15;
      const int8_t byte = bytes >> 8 * (nibble & 7);
      result |= uint32_t(uint8_t(nibble & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    t[d] = result;
  };
}

}  // namespace

std::vector<Decoder> bit_decoders() {
  return {{"not", invert},
          {"and", bitwise<std::bit_and<>>},
          {"or", bitwise<std::bit_or<>>},
          {"xor", bitwise<std::bit_xor<>>},
          {"lop3", look_up},
          {"shl", shift<true>},
          {"shr", shift<false>},
          {"shf", funnel_shift},
          {"popc", count_bits},
          {"brev", reverse_bits},
          {"bfind", find_top_bit},
          {"bfe", extract_bits},
          {"bfi", insert_bits},
          {"prmt", permute}};
}

}  // namespace ptxsim
