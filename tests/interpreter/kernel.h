// A kernel, decoded and ready to run.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace interpreter {

struct Thread;

// An index into a thread's registers. Constants and special registers have slots too, so that
// every operand is read in the same way.
using Slot = uint32_t;

using Action = std::function<void(Thread&)>;

// The first kilobyte of shared memory is the system's.
constexpr uint32_t kSharedStart = 1024;

// Which lanes must reach an instruction before it runs, once, for all of them.
enum class Meeting : uint8_t {
  kNone,       // each thread runs it alone
  kMembers,    // the lanes that a mask operand names, less those that have exited
  kLiveLanes,  // .aligned barriers
  kWholeWarp,  // other .aligned instructions, which need all 32 lanes
};

struct Instruction {
  Action action;
  Slot guard;
  bool guard_negated = false;
  Meeting meeting = Meeting::kNone;
  bool meets_elsewhere = false;  // lanes may wait at different copies of this instruction
  Slot members = 0;
  int line = 0;
  std::string_view source;
};

struct Kernel {
  struct Parameter {
    uint32_t offset, bytes;
  };

  // A slot whose value depends on the thread.
  struct Special {
    Slot slot;
    std::function<uint64_t(const Thread&)> value;
  };

  std::vector<Instruction> code;
  std::vector<uint64_t> initial_registers;
  std::vector<Special> specials;
  std::vector<Parameter> parameters;
  uint32_t parameter_bytes = 0, local_bytes = 0;
  uint32_t dynamic_shared_start = kSharedStart;  // static variables lie before it
  uint32_t max_threads = 1024;
};

// Throws if the kernel holds an instruction or modifier that is not modelled, reachable or not.
// The result points into `ptx`.
Kernel parse_kernel(std::string_view ptx, std::string_view name);

}  // namespace interpreter
