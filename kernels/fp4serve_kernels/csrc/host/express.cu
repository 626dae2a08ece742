// This file implements express_api.h.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "host/device.h"
#include "host/express_api.h"

namespace fp4 {
namespace {

// The caller's other work waits for this long. Once a launch has finished, the next call is near.
constexpr double kSpinSeconds = 40e-6, kSpinSecondsAfterLaunch = 80e-6;

// These headers have calls of one kind, each from a different caller.
struct Batch {
  Fp4Watched* calls[kMaxExpressCallers];
  int size = 0;
};

double now() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double>(elapsed).count();
}

uint64_t load_acquire(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

// Moves `index` to a match. Calls recur in the order of their entries, so it is seldom far away.
template <class Item, class Matches>
bool seek(const Item* items, int count, uint64_t& index, Matches matches) {
  for (int tried = 0; tried < count; ++tried, ++index) {
    if (index >= uint64_t(count)) index = 0;
    if (matches(items[index])) return true;
  }
  return false;
}

// Returns whether the running launch has just finished.
bool collect_report(Fp4Express& express) {
  if (!express.is_running || !load_acquire(express.report->nanoseconds)) return false;
  std::memcpy(express.last_report, express.report, express.report_bytes);
  express.report->nanoseconds = 0;
  express.is_running = false;
  return true;
}

// Returns false if the header's call cannot be launched with the batch, nor just after it.
bool join(const Fp4Express& express, Fp4Watched& call, Batch& batch) {
  const uint64_t shape = load_acquire(call.header->shape);
  const auto is_its_order = [&](const Fp4Order& order) {
    return order.shape == shape && order.header == call.header;
  };
  if (!seek(express.orders, express.num_orders, call.order, is_its_order)) return false;
  const Fp4Order& order = express.orders[call.order];
  if (!std::count(express.callers, express.callers + express.num_callers, order.caller))
    return false;
  const auto has_its_caller = [&](const Fp4Watched* other) {
    return express.orders[other->order].caller == order.caller;
  };
  if (std::any_of(batch.calls, batch.calls + batch.size, has_its_caller)) return true;
  batch.calls[batch.size++] = &call;
  return order.kind == express.orders[batch.calls[0]->order].kind;
}

// Returns false if there is a new call that the engine has to take.
bool gather(const Fp4Express& express, bool is_idle, Batch& batch) {
  for (int index = 0; index < express.num_watched; ++index) {
    Fp4Watched& call = express.watched[index];
    const uint64_t sequence = load_acquire(call.header->sequence);
    if (sequence == *call.seen) continue;
    if (sequence == *call.deferred && load_acquire(call.header->on_host) != sequence) continue;
    if (sequence != call.sequence) {
      call.sequence = sequence;
      call.arrived_at = now();
    }
    if (!is_idle || !join(express, call, batch)) return false;
  }
  return true;
}

int32_t launch(Fp4Express& express, const Batch& batch) {
  const double began = now();
  uint64_t tokens = 0;
  for (int index = 0; index < batch.size; ++index) {
    const Fp4Watched& call = *batch.calls[index];
    Fp4Source& source = express.sources[index] = express.orders[call.order].source;
    source.first_token = tokens;
    tokens += source.tokens;
    source.signal.value += call.sequence << express.sequence_shift;
    source.pipeline.sequence = call.sequence;
    if (load_acquire(call.header->on_host) == call.sequence)
      source.pipeline.request_progress = nullptr;
    express.launched[index] = {call.order, call.sequence, load_acquire(call.header->clipped),
                               began - call.arrived_at};
  }
  const uint64_t kind = express.orders[batch.calls[0]->order].kind;
  const auto fits = [&](const Fp4Graph& graph) {
    return graph.kind == kind && graph.calls == uint64_t(batch.size) &&
           graph.min_tokens <= tokens && tokens <= graph.max_tokens;
  };
  if (!seek(express.graphs, express.num_graphs, express.graph, fits)) return kCallWithoutOrder;

  const auto graph = static_cast<cudaGraphExec_t>(express.graphs[express.graph].graph);
  const auto stream = static_cast<cudaStream_t>(express.stream);
  const auto replay = [&] { check(cudaGraphLaunch(graph, stream), "replaying a graph"); };
  if (on_device(express.device, replay)) return kLaunchFailed;
  for (int index = 0; index < batch.size; ++index)
    *batch.calls[index]->seen = batch.calls[index]->sequence;
  express.is_running = true;
  express.launch_seconds = now() - began;
  return express.graph;
}

int32_t watch(Fp4Express& express, bool is_idle) {
  double until = now() + kSpinSeconds * is_idle;
  int32_t found = kNothing;
  do {
    if (collect_report(express) && is_idle) until = now() + kSpinSecondsAfterLaunch;
    Batch batch;
    if (!gather(express, is_idle, batch)) return kCallWithoutOrder;
    if (batch.size && batch.size == express.num_callers) {
      if (!express.is_running) return launch(express, batch);
      found = kCallWithoutOrder;  // That stands if the running launch does not end in time.
    } else {
      for (int index = 0; index < batch.size; ++index) {
        if (now() > batch.calls[index]->arrived_at + express.max_hold_seconds)
          return kCallWithoutOrder;
      }
    }
  } while (now() < until);
  return found;
}

}  // namespace
}  // namespace fp4

int32_t fp4_watch(Fp4Express* express, bool is_idle) { return fp4::watch(*express, is_idle); }
