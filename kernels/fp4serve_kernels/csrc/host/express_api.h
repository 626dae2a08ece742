// This function polls mailboxes' headers, and launches the calls that it has standing orders for.
// Python takes 30 µs from a header to a launch. _native/abi.py mirrors the structs field by field.
#pragma once

#include "moe/in_place_api.h"

struct Fp4Header {
  uint64_t sequence, shape, clipped, on_host;
};

struct Fp4Watched {
  const Fp4Header* header;
  uint64_t* seen;            // The header has a new call if its sequence number differs from this.
  const uint64_t* deferred;  // The call with this number is not new until it is whole on the host.
};

// Says that a call with this shape in this header is to be launched as this graph.
struct Fp4Order {
  const Fp4Header* header;
  uint64_t shape;
  void* graph;
  Fp4Source source;  // The sequence number, shifted by sequence_shift, is added to its signal.
};

struct Fp4Express {
  const Fp4Watched* watched;
  const Fp4Order* orders;
  Fp4Source* source;  // Every order's graph reads this source, and writes this report.
  Fp4Report* report;
  Fp4Report* last_report;  // A finished launch's report is moved here.
  void* stream;
  int32_t device, num_watched, num_orders, sequence_shift;
  int32_t report_bytes;  // of the launch that is running
  // The function keeps the rest. The last three describe the latest launch.
  int32_t is_running;
  uint64_t sequence, clipped;
  double launch_seconds;
};

enum Fp4Found : int32_t { kLaunchFailed = -3, kCallWithoutOrder = -2, kNothing = -1 };

#pragma GCC visibility push(default)
// Spins for some tens of microseconds if `is_idle`, and otherwise looks once and launches nothing.
// Returns the index of the order that it has launched, or an Fp4Found.
extern "C" int32_t fp4_watch(Fp4Express* express, bool is_idle);
#pragma GCC visibility pop
