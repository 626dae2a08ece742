// These helpers decode an instruction that has one result, and one or two operands of one type.
#pragma once

#include "machine.h"
#include "statement.h"

namespace ptxsim {

using Bits = uint64_t;

inline Type integer_type(Statement& s) {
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

}  // namespace ptxsim
