// Global memory is the host's own, within the ranges that a test has allowed.
#pragma once

#include "happens_before.h"

namespace ptxsim {

class GlobalMemory {
 public:
  void allow(uint64_t start, uint64_t bytes, bool writable);
  void make_stale(uint64_t start, uint64_t bytes, const void* old);
  void forget() { *this = {}; }

  // A launch that `overlaps` uses PDL, and may start before the previous one has finished.
  void begin_launch(bool overlaps);

  // Records that some CTA waited for the previous launch before it let the next one start.
  void note_launch_waited() { waited_ = true; }

  uint8_t* touch(const Thread& thread, uint64_t address, uint64_t bytes, Use use);

 private:
  struct Interval {
    uint64_t start = ~0ull, end = 0;
  };

  static bool any_meets(const std::vector<Interval>& intervals, uint64_t address, uint64_t bytes);

  struct Range {
    Interval extent;
    bool writable;
    Interval read, written;  // These are the parts that this launch has accessed.

    bool permits(uint64_t address, uint64_t bytes, Use use) const {
      return extent.start <= address && address < extent.end && bytes <= extent.end - address &&
             (writable || use == Use::kRead);
    }
  };

  Range& find(uint64_t address, uint64_t bytes, Use use);

  std::vector<Range> ranges_;
  size_t last_found_ = 0;
  // Launches that may still be running have accessed these. The launch before the first one may
  // have read anything.
  std::vector<Interval> being_read_{{0, ~0ull}}, being_written_;
  Interval stale_;
  std::vector<uint8_t> stale_bytes_;
  bool overlaps_ = false, waited_ = false;
};

}  // namespace ptxsim
