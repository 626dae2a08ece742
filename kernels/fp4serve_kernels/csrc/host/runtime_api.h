// These functions batch the CUDA runtime calls that a server makes around the kernels.
// _native/abi.py mirrors the structs field by field.
#pragma once

#include <stdint.h>

struct Fp4Copy {
  void* to;
  const void* from;
  int64_t bytes;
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

// Waits for `after_event`, queues the copies, and records `then_event`. Either event may be null. A
// copy to pageable host memory blocks until the stream reaches it.
const char* fp4_copy(const Fp4Copy* copies, int32_t count, void* after_event, void* then_event,
                     int32_t device, void* stream);

// Queues the copies, and then the graph between the two events.
const char* fp4_replay(const Fp4Copy* copies, int32_t count, void* graph, void* start_event,
                       void* end_event, int32_t device, void* stream);

// Returns as soon as there is progress, or after a few microseconds without any.
const char* fp4_poll(Fp4BatchEvents* batch);
}
#pragma GCC visibility pop
