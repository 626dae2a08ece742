// This file reads the container in which nvcc embeds device code.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace ptxsim {

// Returns the newest PTX that an sm_100 can run, or an empty view. The code must have been built
// with --no-compress.
inline std::string_view find_ptx(const void* registered) {
  struct Header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t body_bytes;
  };
  struct Wrapper {
    uint32_t magic, version;
    const Header* header;
  };
  struct Entry {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t body_bytes;
    uint32_t unused[3], capability;
  };
  constexpr uint16_t kPtx = 1;
  constexpr uint32_t kCapability = 100;

  const Header& header = *static_cast<const Wrapper*>(registered)->header;
  const char* const body = reinterpret_cast<const char*>(&header) + header.header_bytes;
  std::string_view best;
  uint32_t best_capability = 0;
  for (uint64_t offset = 0; offset < header.body_bytes;) {
    const Entry& entry = *reinterpret_cast<const Entry*>(body + offset);
    const char* const code = body + offset + entry.header_bytes;
    if (entry.kind == kPtx && best_capability < entry.capability &&
        entry.capability <= kCapability) {
      best = {code, strnlen(code, entry.body_bytes)};
      best_capability = entry.capability;
    }
    offset += entry.header_bytes + entry.body_bytes;
  }
  return best;
}

}  // namespace ptxsim
