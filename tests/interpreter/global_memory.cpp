#include "global_memory.h"

#include "machine.h"

namespace interpreter {

void GlobalMemory::allow(uint64_t start, uint64_t bytes, bool writable) {
  ranges_.push_back({{start, start + bytes}, writable});
}

void GlobalMemory::begin_launch(bool overlaps) {
  // Unless the last launch waited, those before it may be running too.
  if (waited_ || !overlaps) unsettled_.clear();
  for (Range& range : ranges_) {
    if (overlaps && range.written.end) unsettled_.push_back(range.written);
    range.written = {};
  }
  waited_ = false;
}

uint8_t* GlobalMemory::touch(const Thread& thread, uint64_t address, uint64_t bytes, Use use) {
  Interval& written = find(address, bytes, use).written;
  if (use != Use::kRead) {
    written = {std::min(written.start, address), std::max(written.end, address + bytes)};
  } else if (!thread.awaited_previous_launch) {
    for (const Interval& interval : unsettled_) {
      if (address < interval.end && interval.start < address + bytes) {
        fail(kRace, "reads %#lx, which an earlier launch wrote, with no griddepcontrol.wait",
             address);
      }
    }
  }
  return reinterpret_cast<uint8_t*>(address);
}

GlobalMemory::Range& GlobalMemory::find(uint64_t address, uint64_t bytes, Use use) {
  for (size_t tried = 0; tried < ranges_.size(); ++tried) {
    if (ranges_[last_found_].permits(address, bytes, use)) return ranges_[last_found_];
    last_found_ = (last_found_ + 1) % ranges_.size();
  }
  fail(kOutOfBounds, "%lu bytes of global memory at %#lx are in no %s range", bytes, address,
       use != Use::kRead ? "writable" : "allowed");
}

}  // namespace interpreter
