// Instructions that touch only registers.
#include <bit>
#include <cmath>

#include "machine.h"
#include "statement.h"

namespace interpreter {
namespace {

using Bits = uint64_t;

constexpr Type kF32{Type::kFloat, 32};

Type integer_type(Statement& s) {
  const Type type = s.type();
  if (type.is_float()) s.refuse("this instruction on floats");
  return type;
}

template <class Operation>
Action unary(Statement& s, Type type, Operation operation) {
  const Slot d = s.value(), a = s.value();
  return [=](Thread& t) { t[d] = operation(type.extend(t[a])); };
}

// Operands are extended to 64 bits, and whoever reads the result drops the excess.
template <class Operation>
Action binary(Statement& s, Type type, Operation operation) {
  const Slot d = s.value(), a = s.value(), b = s.value();
  return [=](Thread& t) { t[d] = operation(type.extend(t[a]), type.extend(t[b])); };
}

template <class Operation>
Action bitwise(Statement& s) {
  return binary(s, integer_type(s), Operation());
}

// 16-bit floats are worked in fp32, which is wide enough that rounding twice changes nothing.
template <class Operation>
Action floating(Statement& s, Type type, Operation operation) {
  s.accept("rn");
  return binary(s, type, [=](Bits a, Bits b) {
    Bits result = 0;
    for (int i = 0; i < type.count; ++i) {
      result |= type.from_float(operation(type.to_float(a, i), type.to_float(b, i))) << 16 * i;
    }
    return result;
  });
}

template <class Operation>
Action additive(Statement& s) {
  const Type type = s.type();
  return type.is_float() ? floating(s, type, Operation()) : binary(s, type, Operation());
}

Action multiply(Statement& s) {
  const Type type = s.type();
  if (type.is_float()) return floating(s, type, std::multiplies());
  if (s.accept_any({"lo", "wide"}) >= 0) return binary(s, type, std::multiplies());
  s.require({"hi"});
  return binary(s, type, [=](Bits a, Bits b) -> Bits {
    if (type.kind == Type::kSigned) return __int128_t(int64_t(a)) * int64_t(b) >> type.bits;
    return __uint128_t(a) * b >> type.bits;
  });
}

Action multiply_add(Statement& s) {
  s.require_any({"lo", "wide"});
  const Type type = integer_type(s);
  const Slot d = s.value(), a = s.value(), b = s.value(), c = s.value();
  return [=](Thread& t) { t[d] = type.extend(t[a]) * type.extend(t[b]) + t[c]; };
}

// Those that the ISA lets be approximate are exact here.
template <class Function>
Action of_float(Statement& s, std::initializer_list<std::string_view> modifiers,
                Function function) {
  s.require(modifiers);
  return unary(s, kF32, [=](Bits a) { return kF32.from_float(function(kF32.to_float(a))); });
}

Action absolute(Statement& s) {
  return of_float(s, {"f32"}, [](float a) { return std::abs(a); });
}

Action reciprocal(Statement& s) {
  return of_float(s, {"rn", "f32"}, [](float a) { return 1 / a; });
}

Action power_of_two(Statement& s) {
  const bool flushes = s.accept("ftz");
  return of_float(s, {"approx", "f32"},
                  [=](float a) { return flushes && a < -126 ? 0 : std::exp2(a); });
}

Action copy_sign(Statement& s) {
  s.require({"f32"});
  return floating(s, kF32, [](float sign, float size) { return std::copysign(size, sign); });
}

Action fused_multiply_add(Statement& s) {
  s.require({"rn", "f32"});
  const Slot d = s.value(), a = s.value(), b = s.value(), c = s.value();
  return [=](Thread& t) {
    t[d] = kF32.from_float(std::fma(kF32.to_float(t[a]), kF32.to_float(t[b]), kF32.to_float(t[c])));
  };
}

// Dividing by zero is no fault on a GPU; the result is unspecified.
template <class Operation>
Action divide(Statement& s) {
  const Type type = s.type();
  if (type.is_float()) {
    s.require({"approx"});
    return floating(s, type, std::divides());
  }
  return binary(s, type, [=](Bits a, Bits b) -> Bits {
    if (b == 0) return ~0ull;
    if (type.kind == Type::kSigned) return Operation()(__int128_t(int64_t(a)), int64_t(b));
    return Operation()(a, b);
  });
}

template <bool kLarger>
Action extreme(Statement& s) {
  const Type type = s.type();
  if (type.is_float()) {  // a NaN loses to a number
    return floating(s, type,
                    [](float a, float b) { return kLarger ? std::fmax(a, b) : std::fmin(a, b); });
  }
  return binary(s, type, [=](Bits a, Bits b) { return type.less(a, b) == kLarger ? b : a; });
}

Action invert(Statement& s) { return unary(s, integer_type(s), std::bit_not()); }

Action negate(Statement& s) {
  const Type type = s.type();
  if (!type.is_float()) return unary(s, type, std::negate());
  if (type.bits != 32) s.refuse("this instruction on 16-bit floats");
  return of_float(s, {}, std::negate());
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

Action compare(Statement& s) {
  enum { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  constexpr int kOutcomes[] = {kEqual,         kLess | kGreater, kLess,
                               kLess | kEqual, kGreater,         kGreater | kEqual};
  const int ordered = s.accept_any({"eq", "ne", "lt", "le", "gt", "ge"});
  const int wanted =
      ordered >= 0
          ? kOutcomes[ordered]
          : kOutcomes[s.require_any({"equ", "neu", "ltu", "leu", "gtu", "geu"})] | kUnordered;
  const Type type = s.type();
  if (type.count > 1) s.refuse("a comparison of pairs");
  return binary(s, type, [=](Bits a, Bits b) {
    if (!type.is_float())
      return bool(wanted & (a == b ? kEqual : type.less(a, b) ? kLess : kGreater));
    const float x = type.to_float(a), y = type.to_float(b);
    return bool(wanted & (x == y ? kEqual : x < y ? kLess : x > y ? kGreater : kUnordered));
  });
}

Action select(Statement& s) {
  s.type();
  const Slot d = s.value(), a = s.value(), b = s.value(), condition = s.value();
  return [=](Thread& t) { t[d] = t[condition] & 1 ? t[a] : t[b]; };
}

// With a list on one side, mov packs or unpacks, lowest part first.
Action move(Statement& s) {
  const int bits = s.type().bits;
  const std::vector<Slot> to = s.list(), from = s.list();
  if (to.size() == from.size()) return [d = to[0], a = from[0]](Thread& t) { t[d] = t[a]; };
  const Type part{Type::kUnsigned, uint8_t(bits / std::max(to.size(), from.size()))};
  if (to.size() == 1) {
    return [=](Thread& t) {
      Bits whole = 0;
      for (size_t i = 0; i < from.size(); ++i) whole |= part.extend(t[from[i]]) << part.bits * i;
      t[to[0]] = whole;
    };
  }
  return [=](Thread& t) {
    for (size_t i = 0; i < to.size(); ++i) t[to[i]] = t[from[0]] >> part.bits * i;
  };
}

Action convert(Statement& s) {
  const Type to = s.type(), from = s.type();
  if (to.is_float() != from.is_float()) s.refuse("conversion between integers and floats");
  if (!to.is_float()) return unary(s, from, [=](Bits a) { return to.extend(a); });
  if (to.bits < from.bits) s.require({"rn"});
  const auto rounded = [=](Bits a) { return to.from_float(from.to_float(a)); };
  if (to.count == 1) return unary(s, from, rounded);
  return binary(s, from, [=](Bits high, Bits low) { return rounded(high) << 16 | rounded(low); });
}

}  // namespace

std::vector<Decoder> arithmetic_decoders() {
  return {{"add", additive<std::plus<>>},
          {"sub", additive<std::minus<>>},
          {"mul", multiply},
          {"mad", multiply_add},
          {"fma", fused_multiply_add},
          {"div", divide<std::divides<>>},
          {"rem", divide<std::modulus<>>},
          {"min", extreme<false>},
          {"max", extreme<true>},
          {"abs", absolute},
          {"neg", negate},
          {"copysign", copy_sign},
          {"rcp", reciprocal},
          {"ex2", power_of_two},
          {"not", invert},
          {"popc", count_bits},
          {"and", bitwise<std::bit_and<>>},
          {"or", bitwise<std::bit_or<>>},
          {"xor", bitwise<std::bit_xor<>>},
          {"shl", shift<true>},
          {"shr", shift<false>},
          {"brev", reverse_bits},
          {"bfind", find_top_bit},
          {"bfe", extract_bits},
          {"prmt", permute},
          {"setp", compare},
          {"selp", select},
          {"mov", move},
          {"cvt", convert}};
}

}  // namespace interpreter
