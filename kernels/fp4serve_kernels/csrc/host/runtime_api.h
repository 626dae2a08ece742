// These functions batch the CUDA runtime calls that a server makes around the kernels.
// _native/abi.py mirrors the structs field by field.
#pragma once

#include <stdint.h>

struct Fp4Copy {
  void* to;
  const void* from;
  int64_t bytes;
};

// Its copies follow it in memory. The events and the graph may each be null.
struct Fp4Work {
  void *stream, *after_event, *start_event, *graph, *end_event;
  int32_t device, num_copies;
};

enum Fp4Progress : int32_t { kComputing, kComputed, kDone };

// Holds the events of one batch, and the progress that they have shown so far.
struct Fp4BatchEvents {
  void *start_event, *end_event;  // These are recorded around the batch's kernels.
  // This is recorded before the output copies. It is null if those copies block the next kernel.
  void* computed_event;
  void* done_event;
  int32_t device;
  Fp4Progress progress;
  double kernel_seconds;    // The caller makes it negative, and it is set once the kernels end.
  double copy_out_seconds;  // It is set once the batch is done.
};

#pragma GCC visibility push(default)
extern "C" {

// Waits for `after_event`, and queues the copies, `start_event`, the graph and `end_event`, in that
// order. A copy to pageable host memory blocks until the stream reaches it.
const char* fp4_enqueue(const Fp4Work* work);

// Returns as soon as there is progress, or after a few microseconds without any.
const char* fp4_poll(Fp4BatchEvents* batch);
}
#pragma GCC visibility pop
