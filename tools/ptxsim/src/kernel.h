// These types hold a kernel that is decoded and ready to run.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace ptxsim {

struct Thread;

// A slot is an index into a thread's registers. Constants and special registers have slots too, so
// that every operand is read in the same way.
using Slot = uint32_t;

using Action = std::function<void(Thread&)>;

// The first kilobyte of shared memory is the system's.
constexpr uint32_t kSharedStart = 1024;

// Says which lanes must reach an instruction before it runs once for all of them.
enum class Convergence : uint8_t {
  kNone,       // Each thread runs it alone.
  kMembers,    // It needs the lanes in its mask operand that have not exited.
  kLiveLanes,  // An .aligned barrier needs every lane that has not exited.
  kWholeWarp,  // Other .aligned instructions need all 32 lanes.
};

struct Instruction {
  Action action;
  Slot guard;
  bool guard_negated = false;
  Convergence convergence = Convergence::kNone;
  bool converges_anywhere = false;  // Lanes may wait at different copies of this instruction.
  Slot members = 0;
  int line = 0;
  std::string_view source;
};

struct Kernel {
  struct Parameter {
    uint32_t offset, bytes;
  };

  // A special slot's value depends on the thread.
  struct Special {
    Slot slot;
    std::function<uint64_t(const Thread&)> value;
  };

  std::vector<Instruction> code;
  std::vector<uint64_t> initial_registers;
  std::vector<Special> specials;
  std::vector<Parameter> parameters;
  uint32_t parameter_bytes = 0, local_bytes = 0;
  uint32_t dynamic_shared_start = kSharedStart;  // Static variables lie before this.
  uint32_t max_threads = 1024;
};

// Throws if the kernel holds an instruction or modifier that is not modelled, reachable or not.
// The result points into `ptx`.
Kernel parse_kernel(std::string_view ptx, std::string_view name);

}  // namespace ptxsim
