#include "statement.h"

#include <map>

namespace ptxsim {
namespace {

const Decoder* find_decoder(std::string_view opcode) {
  static const auto decoders = [] {
    std::map<std::string_view, Decoder> all;
    for (const auto family : {arithmetic_decoders, barrier_decoders, bit_decoders, flow_decoders,
                              load_store_decoders, mbarrier_decoders, tensor_core_decoders,
                              tma_decoders, tmem_decoders, warp_decoders, warpgroup_decoders}) {
      for (const Decoder& decoder : family()) all.emplace(decoder.name, decoder);
    }
    return all;
  }();
  for (size_t size = opcode.size(); size != opcode.npos; size = opcode.rfind('.')) {
    opcode = opcode.substr(0, size);
    if (const auto found = decoders.find(opcode); found != decoders.end()) return &found->second;
  }
  return nullptr;
}

}  // namespace

std::optional<Type> type_named(std::string_view name) {
  using enum Type::Kind;
  static const std::map<std::string_view, Type> kTypes = {
      {"pred", {kUnsigned, 1}},   {"b8", {kUnsigned, 8}},       {"b16", {kUnsigned, 16}},
      {"b32", {kUnsigned, 32}},   {"b64", {kUnsigned, 64}},     {"u8", {kUnsigned, 8}},
      {"u16", {kUnsigned, 16}},   {"u32", {kUnsigned, 32}},     {"u64", {kUnsigned, 64}},
      {"s8", {kSigned, 8}},       {"s16", {kSigned, 16}},       {"s32", {kSigned, 32}},
      {"s64", {kSigned, 64}},     {"f16", {kFloat, 16}},        {"f32", {kFloat, 32}},
      {"f16x2", {kFloat, 16, 2}}, {"bf16x2", {kBFloat, 16, 2}}, {"bf16", {kBFloat, 16}},
      {"f64", {kFloat, 64}}};
  const auto found = kTypes.find(name);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

void Statement::decode(Instruction& instruction, Names& names) {
  Statement s(instruction, names);
  instruction.guard = names.constant(true);
  if (s.operands_.accept("@")) {
    instruction.guard_negated = s.negated();
    instruction.guard = s.value();
  }
  const std::string_view opcode = s.operands_.next();
  const Decoder* decoder = find_decoder(opcode);
  if (!decoder) s.refuse("this opcode");
  for (std::string_view rest = opcode.substr(decoder->name.size()); !rest.empty();) {
    s.modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));
    rest.remove_prefix(1 + s.modifiers_.back().size());
  }
  instruction.action = decoder->decode(s);
  if (!s.modifiers_.empty()) s.refuse(("the modifier ." + std::string(s.modifiers_[0])).c_str());
  if (s.more()) s.refuse("the last operand");
}

void Statement::refuse(const char* what) const {
  fail(kUnknownInstruction, "%s is not modelled", what);
}

bool Statement::accept(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Statement::accept_any(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (accept(modifier)) return &modifier - modifiers.begin();
  }
  return -1;
}

int Statement::require_any(std::initializer_list<std::string_view> modifiers) {
  const int index = accept_any(modifiers);
  if (index < 0) refuse(("the form without ." + std::string(*modifiers.begin())).c_str());
  return index;
}

void Statement::require(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) require_any({modifier});
}

Type Statement::type() {
  for (const std::string_view modifier : modifiers_) {
    if (const auto type = type_named(modifier)) {
      accept(modifier);
      return *type;
    }
  }
  refuse("this type");
}

Space Statement::space() {
  if (accept("shared::cluster")) return Space::kCluster;
  if (accept("shared::cta") || accept("shared")) return Space::kShared;
  if (accept("global")) return Space::kGlobal;
  if (accept("local")) return Space::kLocal;
  return accept("param") ? Space::kParam : Space::kGeneric;
}

Slot Statement::value() {
  const Slot slot =
      operands_.at_number() ? names_.constant(operands_.number()) : names_.slot(operands_.next());
  operands_.accept(",");
  return slot;
}

Slot Statement::second_result() { return operands_.accept("|") ? value() : names_.slot("_"); }

bool Statement::negated() { return operands_.accept("!"); }

std::vector<Slot> Statement::list(int count) {
  std::vector<Slot> slots;
  if (operands_.accept("{")) {
    while (!operands_.accept("}")) slots.push_back(value());
    operands_.accept(",");
  } else {
    slots.push_back(value());
  }
  if (count && int(slots.size()) != count) refuse("a list of this length");
  return slots;
}

Address Statement::address() {
  operands_.expect("[");
  Address address{value()};
  if (operands_.accept("+")) address.offset = immediate();
  if (at_list()) address.coordinates = list();
  operands_.expect("]");
  operands_.accept(",");
  return address;
}

uint64_t Statement::immediate() {
  const uint64_t value = operands_.number();
  operands_.accept(",");
  return value;
}

void Statement::converge_members(bool elsewhere) {
  converge(Convergence::kMembers);
  instruction_.members = value();
  instruction_.converges_anywhere = elsewhere;
}

void Statement::converge_whole_warp() {
  require({"sync", "aligned"});
  converge(Convergence::kWholeWarp);
}

}  // namespace ptxsim
