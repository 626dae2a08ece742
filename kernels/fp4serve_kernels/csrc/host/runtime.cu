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

void enqueue(const Fp4Work& work) {
  const auto stream = static_cast<cudaStream_t>(work.stream);
  const auto graph = static_cast<cudaGraphExec_t>(work.graph);
  const auto* copies = reinterpret_cast<const Fp4Copy*>(&work + 1);
  if (work.after_event)
    check(cudaStreamWaitEvent(stream, event_of(work.after_event)), "ordering a copy");
  for (const Fp4Copy* copy = copies; copy < copies + work.num_copies; ++copy)
    check(cudaMemcpyAsync(copy->to, copy->from, copy->bytes, cudaMemcpyDefault, stream), "copying");
  record(work.start_event, stream);
  if (graph) check(cudaGraphLaunch(graph, stream), "replaying a graph");
  record(work.end_event, stream);
}

void poll(Fp4BatchEvents& batch) {
  auto until = std::chrono::steady_clock::now() + kPollTime;
  do {
    if (batch.kernel_seconds < 0) {
      if (!is_complete(batch.end_event)) continue;
      // Reading a time takes microseconds, which the output copies hide.
      batch.kernel_seconds = seconds_between(batch.start_event, batch.end_event);
      until += kPollTime;  // A short copy would otherwise often end between two polls.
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

const char* fp4_enqueue(const Fp4Work* work) {
  return on_device(work->device, [&] { enqueue(*work); });
}

const char* fp4_poll(Fp4BatchEvents* batch) {
  return on_device(batch->device, [&] { poll(*batch); });
}
