// This file decodes the arithmetic instructions.
#include <cmath>

#include "operands.h"

namespace ptxsim {
namespace {

constexpr Type kF32{Type::kFloat, 32}, kF64{Type::kFloat, 64};

// Narrower floats are computed in fp64, which is wide enough that double rounding changes nothing.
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

// Functions that the ISA allows to be approximate are exact here.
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
  if (!s.accept("approx")) return of_float(s, {"rn", "f32"}, [](float a) { return 1 / a; });
  const auto flushed = [](float a) { return std::fpclassify(a) == FP_SUBNORMAL ? a * 0 : a; };
  return of_float(s, {"ftz", "f32"}, [=](float a) { return flushed(1 / flushed(a)); });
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
  s.require({"rn"});
  const Type type = s.require_any({"f32", "f64"}) ? kF64 : kF32;
  const Slot d = s.value(), a = s.value(), b = s.value(), c = s.value();
  return [=](Thread& t) {
    const double x = type.to_float(t[a]), y = type.to_float(t[b]), z = type.to_float(t[c]);
    t[d] = type.from_float(type.bits == 64 ? std::fma(x, y, z) : std::fmaf(x, y, z));
  };
}

// Dividing by zero is no fault on a GPU; the result is unspecified.
template <class Operation>
Action divide(Statement& s) {
  const Type type = s.type();
  if (type.is_float()) {
    s.require_any({"approx", "rn"});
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
  const bool keeps_nan = s.accept("NaN");
  const Type type = s.type();
  if (type.is_float()) {  // A NaN loses to a number, unless the instruction has .NaN.
    return floating(s, type, [keeps_nan](double a, double b) -> double {
      if (keeps_nan && std::isunordered(a, b)) return NAN;
      return kLarger ? std::fmax(a, b) : std::fmin(a, b);
    });
  }
  return binary(s, type, [=](Bits a, Bits b) { return type.less(a, b) == kLarger ? b : a; });
}

Action negate(Statement& s) {
  const Type type = s.type();
  if (!type.is_float()) return unary(s, type, std::negate());
  if (type.bits != 32) s.refuse("this instruction on 16-bit floats");
  return of_float(s, {}, std::negate());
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
    const double x = type.to_float(a), y = type.to_float(b);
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

// The conversion saturates, and NaN gives zero.
Action to_integer(Statement& s, Type to, Type from) {
  s.require({"rzi"});
  if (to.kind != Type::kSigned || to.bits != 32) s.refuse("this integer type");
  return unary(s, from, [=](Bits a) -> int64_t {
    const double value = from.to_float(a);
    return std::isnan(value) ? 0 : std::clamp<double>(value, INT32_MIN, INT32_MAX);
  });
}

Action from_integer(Statement& s, Type to, Type from) {
  s.require({"rn"});
  if (from.bits > 32) s.refuse("this integer type");
  return unary(s, from, [=](Bits a) { return to.from_float(int64_t(a)); });
}

Action convert(Statement& s) {
  const Type to = s.type(), from = s.type();
  if (to.is_float() != from.is_float())
    return (to.is_float() ? from_integer : to_integer)(s, to, from);
  if (!to.is_float()) return unary(s, from, [=](Bits a) { return to.extend(a); });
  if (s.accept("rpi"))
    return unary(s, from, [=](Bits a) { return to.from_float(std::ceil(from.to_float(a))); });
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
          {"setp", compare},
          {"selp", select},
          {"mov", move},
          {"cvt", convert}};
}

}  // namespace ptxsim
