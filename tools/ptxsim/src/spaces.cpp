#include "spaces.h"

namespace ptxsim {
namespace {

// No host pointer has its top bit set.
constexpr uint64_t kWindows = 1ull << 63;
constexpr int kWindowBits = 32;

uint8_t* within(std::vector<uint8_t>& memory, const char* name, uint64_t offset, uint32_t bytes) {
  if (offset > memory.size() || bytes > memory.size() - offset) {
    fail(kOutOfBounds, "%u bytes at %#lx, but %s memory ends at %#zx", bytes, offset, name,
         memory.size());
  }
  return memory.data() + offset;
}

void check_order(const Access& earlier, const Access& access, const Clock& clock, uint32_t offset) {
  if (!clock.done.covers(earlier.epoch)) report_race("shared address", offset, earlier);
  const bool crosses_proxies =
      earlier.use != Use::kRead && !earlier.in_async_proxy() && access.in_async_proxy();
  if (crosses_proxies && !clock.proxied.covers(earlier.epoch)) {
    fail(kMissingFence, "no fence.proxy.async follows the write to shared address %#x by %s",
         offset, describe(earlier.site).c_str());
  }
}

}  // namespace

uint64_t window(Space space) {
  if (space == Space::kCluster) space = Space::kShared;
  return space == Space::kGlobal ? 0 : kWindows | uint64_t(space) << kWindowBits;
}

SpaceAddress resolve(Thread& thread, Space space, const Address& operand) {
  const uint64_t address = thread[operand.base] + operand.offset;
  if (space == Space::kShared || space == Space::kCluster) return {space, uint32_t(address)};
  if (space != Space::kGeneric) return {space, address};
  for (const Space windowed : {Space::kCluster, Space::kLocal, Space::kParam}) {
    if ((address ^ window(windowed)) >> kWindowBits == 0) return {windowed, uint32_t(address)};
  }
  return {Space::kGlobal, address};
}

SharedAddress locate(Thread& thread, SpaceAddress at) {
  const uint64_t rank = at.address >> kRankShift;
  const bool reachable = at.space == Space::kCluster
                             ? rank < thread.cluster.ctas.size()
                             : at.space == Space::kShared && int(rank) == thread.cta.rank;
  if (!reachable) {
    fail(kOutOfBounds, "%#lx is not in the shared memory of this %s", at.address,
         at.space == Space::kCluster ? "cluster" : "CTA");
  }
  return {thread.cluster.ctas[rank], uint32_t(at.address % (1 << kRankShift))};
}

void check_alignment(uint64_t address, uint32_t alignment, const char* what) {
  if (address & (alignment - 1)) {
    fail(kMisaligned, "%s %#lx is not a multiple of %u", what, address, alignment);
  }
}

uint8_t* touch(SharedAddress at, uint32_t bytes, Access access, const Clock& clock) {
  constexpr uint32_t kCellBytes = SharedMemory::kCellBytes;
  SharedMemory& shared = at.cta.shared;
  if (at.offset < kSharedStart) fail(kOutOfBounds, "shared address %#x is reserved", at.offset);
  uint8_t* const data = within(shared.bytes, "shared", at.offset, bytes);
  for (uint32_t offset = at.offset, end; offset < at.offset + bytes; offset = end) {
    const uint32_t index = offset / kCellBytes;
    end = std::min(at.offset + bytes, (index + 1) * kCellBytes);
    access.parts = cell_parts(offset, end);
    if (access.use != Use::kRead && access.parts & shared.mbarrier_parts[index]) {
      fail(kIllegalInstruction, "overwrites an mbarrier near shared address %#x", offset);
    }
    shared.cells[index].for_each_conflict(
        access, [&](const Access& earlier) { check_order(earlier, access, clock, offset); });
    shared.cells[index].record(access);
  }
  return data;
}

namespace {

// `stored` points to the bytes that a write will store, or is null if they are not known.
uint8_t* reach(Thread& thread, SpaceAddress at, uint32_t bytes, Use use, const uint8_t* stored) {
  check_alignment(at.address, bytes, "the address");
  Launch& launch = thread.cluster.launch;
  switch (at.space) {
    case Space::kGlobal:
      return launch.device.memory.touch(thread, at.address, bytes, use);
    case Space::kLocal:
      return within(thread.local, "local", at.address, bytes);
    case Space::kParam:
      if (use != Use::kRead) fail(kOutOfBounds, "parameters are not writable");
      return within(launch.parameters, "parameter", at.address, bytes);
    default:
      const SharedAddress shared = locate(thread, at);
      const uint8_t* const held = within(shared.cta.shared.bytes, "shared", shared.offset, bytes);
      Access access = thread.access(use);
      access.repeats = stored && std::equal(stored, stored + bytes, held);
      if (&shared.cta != &thread.cta) shared.cta.track_until_exit(access);
      return touch(shared, bytes, access, thread.clock);
  }
}

}  // namespace

uint8_t* touch(Thread& thread, SpaceAddress at, uint32_t bytes, Use use) {
  return reach(thread, at, bytes, use, nullptr);
}

void write(Thread& thread, SpaceAddress at, const uint8_t* data, uint32_t bytes) {
  std::copy_n(data, bytes, reach(thread, at, bytes, Use::kWrite, data));
}

void report_race(const char* memory, uint32_t place, const Access& earlier) {
  fail(kRace, "nothing orders this after the %s of %s %#x by %s",
       earlier.use != Use::kRead ? "write" : "read", memory, place, describe(earlier.site).c_str());
}

}  // namespace ptxsim
