// A Statement is one instruction's text, as its decoder reads it. A decoder takes the modifiers and
// operands that it understands. Anything left over is an error, because ignoring it could hide a
// bug.
#pragma once

#include <initializer_list>
#include <optional>

#include "kernel.h"
#include "numbers.h"
#include "tokens.h"

namespace ptxsim {

// Resolves the names that a statement can see.
class Names {
 public:
  virtual Slot slot(std::string_view name) = 0;
  virtual Slot constant(uint64_t value) = 0;
  virtual uint32_t label(std::string_view name) = 0;
};

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kCluster, kLocal, kParam };

struct Address {
  Slot base;
  int64_t offset = 0;
  std::vector<Slot> coordinates;  // Only a tensor map has these.
};

std::optional<Type> type_named(std::string_view name);

class Statement {
 public:
  // Fills in `instruction`, whose source is set.
  static void decode(Instruction& instruction, Names& names);

  // These consume modifiers, which are named without their dots and may come in any order.
  // accept_any returns the index of the one that it found, or -1.
  bool accept(std::string_view modifier);
  int accept_any(std::initializer_list<std::string_view> modifiers);
  int require_any(std::initializer_list<std::string_view> modifiers);
  void require(std::initializer_list<std::string_view> modifiers);
  Type type();
  Space space();
  int cta_group() { return accept_any({"cta_group::1", "cta_group::2"}) == 1 ? 2 : 1; }

  // These consume operands, from left to right.
  bool more() const { return !operands_.done(); }
  bool at_list() const { return operands_.peek() == "{"; }
  Slot value();
  Slot value_or(uint64_t fallback) { return more() ? value() : names_.constant(fallback); }
  Slot second_result();  // This reads the `|p` after a result, if any.
  bool negated();        // This reads the `!` before a predicate.
  // This reads a list in braces, or one bare value. It checks the length if `count` is given.
  std::vector<Slot> list(int count = 0);
  Address address();
  uint64_t immediate();
  uint32_t label() { return names_.label(operands_.next()); }

  // These make the instruction warp-wide. Its action runs once, with the first lane, and finds
  // the others in Warp::converged.
  void converge(Convergence convergence) { instruction_.convergence = convergence; }
  void converge_members(bool elsewhere = false);  // This reads the mask operand.
  void converge_whole_warp();                     // This consumes .sync.aligned.

  [[noreturn]] void refuse(const char* what) const;

 private:
  Statement(Instruction& instruction, Names& names)
      : instruction_(instruction), names_(names), operands_(instruction.source, instruction.line) {}

  Instruction& instruction_;
  Names& names_;
  Tokens operands_;
  std::vector<std::string_view> modifiers_;
};

// An opcode goes to the decoder with the longest name that it starts with.
struct Decoder {
  std::string_view name;
  Action (*decode)(Statement&);
};

std::vector<Decoder> arithmetic_decoders();
std::vector<Decoder> barrier_decoders();
std::vector<Decoder> bit_decoders();
std::vector<Decoder> flow_decoders();
std::vector<Decoder> load_store_decoders();
std::vector<Decoder> mbarrier_decoders();
std::vector<Decoder> tensor_core_decoders();
std::vector<Decoder> tma_decoders();
std::vector<Decoder> tmem_decoders();
std::vector<Decoder> warp_decoders();
std::vector<Decoder> warpgroup_decoders();

}  // namespace ptxsim
