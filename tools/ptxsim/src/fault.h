// The interpreter throws a Fault when a kernel breaks a rule. The scheduler adds where it happened.
#pragma once

#include <string>

namespace ptxsim {

// Every report starts with one of these.
inline constexpr char kDeadlock[] = "deadlock";
inline constexpr char kRace[] = "race";
inline constexpr char kOutOfBounds[] = "out of bounds";
inline constexpr char kMisaligned[] = "misaligned";
inline constexpr char kIllegalDescriptor[] = "illegal descriptor";
inline constexpr char kIllegalInstruction[] = "illegal instruction";
inline constexpr char kUnknownInstruction[] = "unknown instruction";
inline constexpr char kMissingFence[] = "missing fence";
inline constexpr char kUnfinishedWork[] = "unfinished work";

struct Fault {
  const char* kind;
  std::string detail;
};

[[gnu::format(printf, 1, 2)]] std::string text(const char* format, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void fail(const char* kind, const char* format, ...);

}  // namespace ptxsim
