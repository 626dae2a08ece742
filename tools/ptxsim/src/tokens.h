// This file splits PTX text into words and punctuation marks.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>
#include <string_view>

#include "fault.h"

namespace ptxsim {

class Tokens {
 public:
  explicit Tokens(std::string_view text, int line = 1) : rest_(text), line_(line) { skip(0); }

  bool done() const { return rest_.empty(); }
  int line() const { return line_; }

  std::string_view peek() const {
    size_t size = 0;
    while (size < rest_.size()) {
      if (rest_.substr(size, 2) == "::") {
        size += 2;
      } else if (std::isalnum(rest_[size]) || kWordMarks.find(rest_[size]) != kWordMarks.npos) {
        ++size;
      } else {
        break;
      }
    }
    return rest_.substr(0, std::max<size_t>(size, 1));
  }

  std::string_view next() {
    if (done()) fail(kUnknownInstruction, "the text ends early");
    return skip(peek().size());
  }

  bool accept(std::string_view token) {
    if (peek() != token) return false;
    next();
    return true;
  }

  void expect(const char* token) {
    if (!accept(token)) fail(kUnknownInstruction, "expected `%s` in line %d", token, line_);
  }

  bool at_number() const { return !done() && (std::isdigit(rest_[0]) || rest_[0] == '-'); }

  // Reads an integer, or the bits of a float, which PTX writes as 0f or 0d and hexadecimal digits.
  uint64_t number() {
    if (accept("-")) return -number();
    const std::string word(next());
    const bool is_float =
        word[0] == '0' && (std::tolower(word[1]) == 'f' || std::tolower(word[1]) == 'd');
    char* end;
    const uint64_t value = std::strtoull(word.c_str() + 2 * is_float, &end, is_float ? 16 : 0);
    if (*end && *end != 'U') fail(kUnknownInstruction, "`%s` is not a number", word.c_str());
    return value;
  }

  // Returns the text before `mark`, and moves past both.
  std::string_view until(char mark) {
    const std::string_view before = rest_.substr(0, rest_.find(mark));
    skip(std::min(before.size() + 1, rest_.size()));
    return before;
  }

 private:
  static constexpr std::string_view kWordMarks = "_$%.";

  std::string_view skip(size_t size) {
    const std::string_view skipped = rest_.substr(0, size);
    for (; size < rest_.size(); ++size) {
      if (rest_.substr(size, 2) == "//") size = std::min(rest_.find('\n', size), rest_.size() - 1);
      if (!std::isspace(rest_[size])) break;
    }
    line_ += std::count(rest_.begin(), rest_.begin() + size, '\n');
    rest_.remove_prefix(size);
    return skipped;
  }

  std::string_view rest_;
  int line_;
};

}  // namespace ptxsim
