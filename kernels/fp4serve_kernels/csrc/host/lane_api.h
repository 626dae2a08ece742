// What a server needs around the kernels, in few calls. _native/abi.py mirrors it field by field.
#pragma once

#include <stdint.h>

struct Fp4Copy {
  void* to;
  const void* from;
  int64_t bytes;
};

enum Fp4Progress : int32_t { kComputing, kComputed, kDone };

// The events of one batch, and what they have shown so far.
struct Fp4Watch {
  void *start_event, *end_event;  // around its kernels
  void* computed_event;           // before its copies out; null if those hold up the next kernel
  void* done_event;
  int32_t device;
  Fp4Progress progress;
  double kernel_seconds, copy_out_seconds;  // once it is done
};

#pragma GCC visibility push(default)
extern "C" {

// Queues copies behind one event, and another event behind them. Either may be null. A copy to
// host memory that is not pinned waits for the stream.
const char* fp4_copy(const Fp4Copy* copies, int32_t count, void* after_event, void* then_event,
                     int32_t device, void* stream);

const char* fp4_replay(void* graph, void* start_event, void* end_event, int32_t device,
                       void* stream);

// Returns as soon as there is progress, or after a few microseconds without any.
const char* fp4_watch(Fp4Watch* watch);
}
#pragma GCC visibility pop
