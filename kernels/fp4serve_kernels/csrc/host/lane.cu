#include <sched.h>

#include <chrono>

#include "host/device.h"
#include "host/lane_api.h"

namespace fp4 {
namespace {

// Longer than the caller takes to come back, and too short for anyone else to notice.
constexpr std::chrono::microseconds kPatience{15};

cudaEvent_t event_of(void* event) { return static_cast<cudaEvent_t>(event); }

bool has_happened(void* event) {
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

void watch(Fp4Watch& batch) {
  const auto until = std::chrono::steady_clock::now() + kPatience;
  do {
    if (has_happened(batch.done_event)) {
      batch.kernel_seconds = seconds_between(batch.start_event, batch.end_event);
      batch.copy_out_seconds = seconds_between(batch.end_event, batch.done_event);
      batch.progress = kDone;
      return;
    }
    if (batch.progress == kComputing && batch.computed_event &&
        has_happened(batch.computed_event)) {
      batch.progress = kComputed;
      return;
    }
  } while (std::chrono::steady_clock::now() < until);
  sched_yield();  // to any thread that shares this core
}

}  // namespace
}  // namespace fp4

using namespace fp4;

const char* fp4_copy(const Fp4Copy* copies, int32_t count, void* after_event, void* then_event,
                     int32_t device, void* stream) {
  return on_device(device, [&] {
    const auto queue = static_cast<cudaStream_t>(stream);
    if (after_event) check(cudaStreamWaitEvent(queue, event_of(after_event)), "ordering a copy");
    for (const Fp4Copy* copy = copies; copy < copies + count; ++copy)
      check(cudaMemcpyAsync(copy->to, copy->from, copy->bytes, cudaMemcpyDefault, queue),
            "copying");
    record(then_event, queue);
  });
}

const char* fp4_replay(void* graph, void* start_event, void* end_event, int32_t device,
                       void* stream) {
  return on_device(device, [&] {
    const auto queue = static_cast<cudaStream_t>(stream);
    record(start_event, queue);
    check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), queue), "replaying a graph");
    record(end_event, queue);
  });
}

const char* fp4_watch(Fp4Watch* batch) {
  return on_device(batch->device, [&] { watch(*batch); });
}
