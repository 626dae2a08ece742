#include "global_memory.h"

#include "machine.h"

namespace ptxsim {

void GlobalMemory::allow(uint64_t start, uint64_t bytes, bool writable) {
  ranges_.push_back({{start, start + bytes}, writable});
}

void GlobalMemory::make_stale(uint64_t start, uint64_t bytes, const void* old) {
  stale_ = {start, start + bytes};
  stale_bytes_.assign(static_cast<const uint8_t*>(old), static_cast<const uint8_t*>(old) + bytes);
}

void GlobalMemory::begin_launch(bool overlaps) {
  overlaps_ = overlaps;
  // Unless the last launch waited, those before it may be running too.
  if (waited_ || !overlaps) being_read_ = being_written_ = {};
  for (Range& range : ranges_) {
    if (overlaps && range.read.end) being_read_.push_back(range.read);
    if (overlaps && range.written.end) being_written_.push_back(range.written);
    range.read = range.written = {};
  }
  waited_ = false;
}

uint8_t* GlobalMemory::touch(const Thread& thread, uint64_t address, uint64_t bytes, Use use) {
  Range& range = find(address, bytes, use);
  const bool reads = use == Use::kRead;
  Interval& touched = reads ? range.read : range.written;
  touched = {std::min(touched.start, address), std::max(touched.end, address + bytes)};
  if (overlaps_ && !thread.awaited_previous_launch) {
    if (reads && stale_.start <= address && address + bytes <= stale_.end)
      return &stale_bytes_[address - stale_.start];
    if (any_meets(being_written_, address, bytes) ||
        (!reads && any_meets(being_read_, address, bytes))) {
      fail(kRace, "%s %#lx, which an earlier launch may be using, with no griddepcontrol.wait",
           reads ? "reads" : "writes", address);
    }
  }
  return reinterpret_cast<uint8_t*>(address);
}

bool GlobalMemory::any_meets(const std::vector<Interval>& intervals, uint64_t address,
                             uint64_t bytes) {
  return std::ranges::any_of(intervals, [&](const Interval& each) {
    return address < each.end && each.start < address + bytes;
  });
}

GlobalMemory::Range& GlobalMemory::find(uint64_t address, uint64_t bytes, Use use) {
  for (size_t tried = 0; tried < ranges_.size(); ++tried) {
    if (ranges_[last_found_].permits(address, bytes, use)) return ranges_[last_found_];
    last_found_ = (last_found_ + 1) % ranges_.size();
  }
  fail(kOutOfBounds, "%lu bytes of global memory at %#lx are in no %s range", bytes, address,
       use != Use::kRead ? "writable" : "allowed");
}

}  // namespace ptxsim
