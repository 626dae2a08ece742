// This function polls mailboxes' headers, and launches the calls that it has standing orders for.
// Python takes 30 µs for each call of a batch. _native/abi.py mirrors the structs field by field.
#pragma once

#include "moe/in_place_api.h"

struct Fp4Header {
  uint64_t sequence, shape, clipped, on_host;
};

struct Fp4Watched {
  const Fp4Header* header;
  uint64_t* seen;            // The header has a new call if its sequence number differs from this.
  const uint64_t* deferred;  // The call with this number is not new until it is whole on the host.
  // The function keeps the rest, which describe the header's latest call.
  uint64_t order, sequence;
  double arrived_at;
};

// Describes the call that has this shape in this header. Calls of one kind can share a launch.
struct Fp4Order {
  const Fp4Header* header;
  uint64_t shape, caller, kind;
  Fp4Source source;  // The sequence number, shifted by sequence_shift, is added to its signal.
};

// Launches this many calls of a kind, if their tokens add up to a number in its range.
struct Fp4Graph {
  void* graph;
  uint64_t kind, calls, min_tokens, max_tokens;
};

struct Fp4Launched {
  uint64_t order, sequence, clipped;
  double held_seconds;
};

constexpr int kMaxExpressCallers = 64;

struct Fp4Express {
  Fp4Watched* watched;
  const Fp4Order* orders;
  const Fp4Graph* graphs;
  const uint64_t* callers;  // These are in step, so each launch has one call from each of them.
  Fp4Source* sources;       // Every graph reads these sources, and writes this report.
  Fp4Report* report;
  Fp4Report* last_report;  // A finished launch's report is moved here.
  Fp4Launched* launched;   // The latest launch's calls are listed here.
  void* stream;
  double max_hold_seconds;  // A call waits this long for the other callers' calls.
  int32_t device, num_watched, num_orders, num_graphs, num_callers, sequence_shift;
  int32_t report_bytes;  // of the launch that is running
  // The function keeps the rest. The last two describe the latest launch.
  int32_t is_running;
  uint64_t graph;
  double launch_seconds;
};

enum Fp4Found : int32_t { kLaunchFailed = -3, kCallWithoutOrder = -2, kNothing = -1 };

#pragma GCC visibility push(default)
// Spins for some tens of microseconds if `is_idle`, and otherwise looks once and launches nothing.
// Returns the index of the graph that it has launched, or an Fp4Found.
extern "C" int32_t fp4_watch(Fp4Express* express, bool is_idle);
#pragma GCC visibility pop
