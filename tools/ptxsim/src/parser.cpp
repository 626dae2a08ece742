// The parser finds a kernel in a module's PTX, lays out its variables, and gives every name a slot.
#include <deque>
#include <map>

#include "machine.h"
#include "statement.h"

namespace ptxsim {
namespace {

// A register holds this until it is written.
constexpr uint64_t kJunk = ~0ull;

struct Variable {
  std::string_view name;
  uint32_t alignment = 1, bytes = 0;  // Dynamic shared memory has no size.

  // Appends the variable to a space that ends at `end`, and returns its offset.
  uint32_t place(uint32_t& end) const {
    end = round_up(end, alignment) + bytes;
    return end - bytes;
  }
};

// Reads `.align 8 .b8 name[16]`, `.u64 .ptr .align 1 name` and the like.
Variable read_variable(Tokens& tokens) {
  Variable variable;
  while (tokens.peek().starts_with('.')) {
    const std::string_view word = tokens.next().substr(1);
    if (word == "align") {
      variable.alignment = std::max<uint32_t>(variable.alignment, tokens.number());
    } else if (const auto type = type_named(word)) {
      variable.bytes = type->bytes();
      variable.alignment = std::max(variable.alignment, variable.bytes);
    } else if (word != "ptr" && word != "global") {
      fail(kUnknownInstruction, "a variable of .%s is not modelled", std::string(word).c_str());
    }
  }
  variable.name = tokens.next();
  if (tokens.accept("[")) {
    variable.bytes *= tokens.at_number() ? tokens.number() : 0;
    tokens.expect("]");
  }
  return variable;
}

// Braces open a scope, which is how inline assembly can repeat its registers and labels.
struct Scope {
  Scope* parent;
  std::map<std::string_view, uint32_t> labels;
  std::map<std::string_view, Slot> slots;
  // For example, %r<100> declares the prefix %r.
  std::vector<std::string_view> register_prefixes;

  bool has_numbered(std::string_view name) const {
    const std::string_view prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
    return std::count(register_prefixes.begin(), register_prefixes.end(), prefix);
  }
};

class Parser : Names {
 public:
  Kernel parse(std::string_view ptx, std::string_view name) {
    const size_t start = ptx.find(".entry " + std::string(name) + "(");
    if (start == ptx.npos) fail(kUnknownInstruction, "the PTX does not hold this kernel");
    for (Tokens module(ptx.substr(0, start)); !module.done();) {
      Tokens line(module.until('\n'));
      line.accept(".extern");
      if (line.accept(".shared")) declare_shared(line);
    }
    Tokens tokens(ptx.substr(start), 1 + std::count(ptx.begin(), ptx.begin() + start, '\n'));
    scope_->slots["_"] = new_slot(kJunk);
    read_header(tokens);
    read_body(tokens);
    decode();
    place_dynamic_shared();
    return std::move(kernel_);
  }

 private:
  void read_header(Tokens& tokens) {
    tokens.until('(');
    while (tokens.accept(".param")) {
      const Variable variable = read_variable(tokens);
      const uint32_t offset = variable.place(kernel_.parameter_bytes);
      kernel_.parameters.push_back({offset, variable.bytes});
      scope_->slots[variable.name] = constant(offset);
      tokens.accept(",");
    }
    tokens.expect(")");
    while (tokens.peek() != "{") {
      const std::string directive(tokens.next());
      uint32_t product = 1;
      for (; tokens.at_number(); tokens.accept(",")) product *= tokens.number();
      if (directive == ".maxntid") {
        kernel_.max_threads = product;
      } else if (directive != ".minnctapersm") {
        fail(kUnknownInstruction, "the directive %s is not modelled", directive.c_str());
      }
    }
  }

  // Labels may be used before they are defined, so this only collects the instructions.
  void read_body(Tokens& tokens) {
    do {
      if (tokens.accept("{")) {
        scope_ = &scopes_.emplace_back(Scope{scope_});
      } else if (tokens.accept("}")) {
        scope_ = scope_->parent;
      } else if (Tokens ahead = tokens; ahead.next(), ahead.accept(":")) {
        scope_->labels[tokens.peek()] = kernel_.code.size();
        tokens = ahead;
      } else {
        const int line = tokens.line();
        read_statement(tokens.until(';'), line);
      }
    } while (scope_->parent);
    scope_ = &scopes_.front();
    read_statement("ret", tokens.line());
  }

  void read_statement(std::string_view source, int line) {
    Tokens tokens(source, line);
    if (tokens.accept(".reg")) {
      tokens.next();  // The type is skipped, since each instruction says how to read a register.
      do {
        const std::string_view name = tokens.next();
        if (tokens.accept("<")) {
          scope_->register_prefixes.push_back(name);
          tokens.until('>');
        } else {
          scope_->slots[name] = new_slot(kJunk);
        }
      } while (tokens.accept(","));
    } else if (tokens.accept(".local")) {
      const Variable variable = read_variable(tokens);
      scope_->slots[variable.name] = constant(variable.place(kernel_.local_bytes));
    } else if (tokens.accept(".shared")) {
      declare_shared(tokens);
    } else if (!tokens.done() && !tokens.accept(".pragma")) {
      kernel_.code.push_back({.line = line, .source = source});
      scope_of_instruction_.push_back(scope_);
    }
  }

  void declare_shared(Tokens& tokens) {
    const Variable variable = read_variable(tokens);
    shared_[variable.name] = variable;
  }

  void decode() {
    for (size_t i = 0; i < kernel_.code.size(); ++i) {
      scope_ = scope_of_instruction_[i];
      try {
        Statement::decode(kernel_.code[i], *this);
      } catch (Fault& fault) {
        fault.detail = describe(kernel_.code[i]) + ": " + fault.detail;
        throw;
      }
    }
  }

  Slot slot(std::string_view name) override {
    for (Scope* scope = scope_; scope; scope = scope->parent) {
      if (scope->slots.contains(name)) return scope->slots[name];
      if (scope->has_numbered(name)) return scope->slots[name] = new_slot(kJunk);
    }
    const Slot slot = scopes_.front().slots[name] = new_slot(kJunk);
    if (!shared_.contains(name)) {
      kernel_.specials.push_back({slot, special_register(name)});
    } else if (const Variable& variable = shared_[name]; variable.bytes) {
      // A variable is placed on first use, so an unused one takes no room.
      bind_shared(slot, variable);
    } else {
      dynamic_shared_.emplace_back(slot, variable);
    }
    return slot;
  }

  Slot constant(uint64_t value) override {
    if (!constants_.contains(value)) constants_[value] = new_slot(value);
    return constants_[value];
  }

  uint32_t label(std::string_view name) override {
    for (Scope* scope = scope_; scope; scope = scope->parent) {
      if (scope->labels.contains(name)) return scope->labels[name];
    }
    fail(kUnknownInstruction, "there is no such label");
  }

  Slot new_slot(uint64_t value) {
    kernel_.initial_registers.push_back(value);
    return kernel_.initial_registers.size() - 1;
  }

  void bind_shared(Slot slot, const Variable& variable) {
    const uint32_t offset = variable.place(kernel_.dynamic_shared_start);
    kernel_.specials.push_back({slot, [=](const Thread& t) { return t.cta.address(offset); }});
  }

  // Every name for dynamic shared memory means the same address.
  void place_dynamic_shared() {
    for (const auto& [_, variable] : dynamic_shared_) variable.place(kernel_.dynamic_shared_start);
    for (const auto& [slot, variable] : dynamic_shared_) bind_shared(slot, variable);
  }

  Kernel kernel_;
  std::deque<Scope> scopes_{1};
  Scope* scope_ = &scopes_.front();
  std::vector<Scope*> scope_of_instruction_;
  std::map<uint64_t, Slot> constants_;
  std::map<std::string_view, Variable> shared_;
  std::vector<std::pair<Slot, Variable>> dynamic_shared_;
};

}  // namespace

Kernel parse_kernel(std::string_view ptx, std::string_view name) {
  return Parser().parse(ptx, name);
}

}  // namespace ptxsim
