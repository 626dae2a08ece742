// This file implements runtime_api.h.
#include <sched.h>

#include <chrono>

#include "host/device.h"
#include "host/runtime_api.h"

namespace fp4 {
namespace {

// A poll spins for this long. It exceeds the time between the caller's polls, but is too short to
// delay its other work.
constexpr std::chrono::microseconds kPollTime{15};

cudaEvent_t event_of(void* event) { return static_cast<cudaEvent_t>(event); }

bool is_complete(void* event) {
  const cudaError_t status = cudaEventQuery(event_of(event));
  if (status == cudaErrorNotReady) return false;
  check(status, "waiting for the GPU");
  return true;
}

double seconds_between(void* start, void* end) {
  float milliseconds;
  check(cudaEventElapsedTime(&milliseconds, event_of(start), event_of(end)), "reading a time");
  return milliseconds / 1e3;
}

void queue_copies(const Fp4Copy* copies, int32_t count, cudaStream_t stream) {
  for (const Fp4Copy* copy = copies; copy < copies + count; ++copy)
    check(cudaMemcpyAsync(copy->to, copy->from, copy->bytes, cudaMemcpyDefault, stream), "copying");
}

void poll(Fp4BatchEvents& batch) {
  const auto until = std::chrono::steady_clock::now() + kPollTime;
  do {
    if (batch.kernel_seconds < 0) {
      if (!is_complete(batch.end_event)) continue;
      // Reading a time takes microseconds, which the output copies hide.
      batch.kernel_seconds = seconds_between(batch.start_event, batch.end_event);
    }
    if (is_complete(batch.done_event)) {
      batch.copy_out_seconds = seconds_between(batch.end_event, batch.done_event);
      batch.progress = kDone;
      return;
    }
    if (batch.progress == kComputing && batch.computed_event && is_complete(batch.computed_event)) {
      batch.progress = kComputed;
      return;
    }
  } while (std::chrono::steady_clock::now() < until);
  sched_yield();  // Another thread may share this core.
}

}  // namespace
}  // namespace fp4

using namespace fp4;

const char* fp4_copy(const Fp4Copy* copies, int32_t count, void* after_event, void* then_event,
                     int32_t device, void* stream) {
  return on_device(device, [&] {
    const auto cuda_stream = static_cast<cudaStream_t>(stream);
    if (after_event)
      check(cudaStreamWaitEvent(cuda_stream, event_of(after_event)), "ordering a copy");
    queue_copies(copies, count, cuda_stream);
    record(then_event, cuda_stream);
  });
}

const char* fp4_replay(const Fp4Copy* copies, int32_t count, void* graph, void* start_event,
                       void* end_event, int32_t device, void* stream) {
  return on_device(device, [&] {
    const auto cuda_stream = static_cast<cudaStream_t>(stream);
    queue_copies(copies, count, cuda_stream);
    record(start_event, cuda_stream);
    check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), cuda_stream), "replaying a graph");
    record(end_event, cuda_stream);
  });
}

const char* fp4_poll(Fp4BatchEvents* batch) {
  return on_device(batch->device, [&] { poll(*batch); });
}
