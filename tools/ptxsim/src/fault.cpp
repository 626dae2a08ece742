#include "fault.h"

#include <cstdarg>
#include <cstdio>

namespace ptxsim {
namespace {

std::string formatted(const char* format, va_list arguments) {
  char buffer[1 << 14];
  std::vsnprintf(buffer, sizeof(buffer), format, arguments);
  return buffer;
}

}  // namespace

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string result = formatted(format, arguments);
  va_end(arguments);
  return result;
}

void fail(const char* kind, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string detail = formatted(format, arguments);
  va_end(arguments);
  throw Fault{kind, std::move(detail)};
}

}  // namespace ptxsim
