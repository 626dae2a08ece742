// These functions turn an address into its bytes, and check the access.
#pragma once

#include "machine.h"
#include "statement.h"

namespace ptxsim {

struct SharedAddress {
  Cta& cta;
  uint32_t offset;
};

struct SpaceAddress {
  Space space;
  uint64_t address;
};

// Returns where a state space lies among generic addresses. Global addresses are the host's own.
uint64_t window(Space space);

// Works out an address operand, and which space it is in if it is generic.
SpaceAddress resolve(Thread& thread, Space space, const Address& operand);

// Finds the CTA that a shared or cluster address names.
SharedAddress locate(Thread& thread, SpaceAddress at);

void check_alignment(uint64_t address, uint32_t alignment, const char* what);

// Checks bounds and races, and records the access. `clock` is that of the thread that issued it.
uint8_t* touch(SharedAddress at, uint32_t bytes, Access access, const Clock& clock);

// Checks an ordinary access in any space. It must be aligned to its size.
uint8_t* touch(Thread& thread, SpaceAddress at, uint32_t bytes, Use use);

// Performs an ordinary store.
void write(Thread& thread, SpaceAddress at, const uint8_t* data, uint32_t bytes);

// Returns the mask of the bytes from `start` to `end` within their shared-memory cell.
inline uint16_t cell_parts(uint32_t start, uint32_t end) {
  return ((1u << (end - start)) - 1) << start % SharedMemory::kCellBytes;
}

[[noreturn]] void report_race(const char* memory, uint32_t place, const Access& earlier);

// This is the swizzle of TMA and of matrix descriptors. `span` is 32, 64 or 128 bytes, or 16 for
// none. The number of a 16-byte chunk within its span is XORed with the address bits from 7 up.
constexpr uint32_t kChunkBytes = 16;
constexpr uint32_t swizzle(uint32_t offset, uint32_t span) {
  return offset ^ (offset >> 3 & (span - kChunkBytes));
}

// The pattern repeats after this many bytes, so a tile must start on a multiple of it.
constexpr uint32_t swizzle_period(uint32_t span) { return 8 * span; }

}  // namespace ptxsim
