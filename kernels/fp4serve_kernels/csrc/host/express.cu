// This file implements express_api.h.
#include <algorithm>
#include <chrono>
#include <cstring>

#include "host/device.h"
#include "host/express_api.h"

namespace fp4 {
namespace {

using Clock = std::chrono::steady_clock;

// The caller's other work waits for this long. Once a launch has finished, the next call is near.
constexpr std::chrono::microseconds kSpinTime{40}, kSpinTimeAfterLaunch{80};

uint64_t load_acquire(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

// Returns whether the running launch has just finished.
bool collect_report(Fp4Express& express) {
  if (!express.is_running || !load_acquire(express.report->nanoseconds)) return false;
  std::memcpy(express.last_report, express.report, express.report_bytes);
  express.report->nanoseconds = 0;
  express.is_running = false;
  return true;
}

const Fp4Order* order_for(const Fp4Express& express, const Fp4Header* header) {
  const uint64_t shape = load_acquire(header->shape);
  const Fp4Order* const end = express.orders + express.num_orders;
  const Fp4Order* const found = std::find_if(express.orders, end, [&](const Fp4Order& order) {
    return order.shape == shape && order.header == header;
  });
  return found == end ? nullptr : found;
}

int32_t launch(Fp4Express& express, const Fp4Order& order, uint64_t sequence) {
  const auto began = Clock::now();
  *express.source = order.source;
  express.source->signal.value += sequence << express.sequence_shift;
  Fp4Pipeline& pipeline = express.source->pipeline;
  pipeline.sequence = sequence;
  if (load_acquire(order.header->on_host) == sequence) pipeline.request_progress = nullptr;
  const auto graph = static_cast<cudaGraphExec_t>(order.graph);
  const auto stream = static_cast<cudaStream_t>(express.stream);
  const auto replay = [&] { check(cudaGraphLaunch(graph, stream), "replaying a graph"); };
  if (on_device(express.device, replay)) return kLaunchFailed;
  express.is_running = true;
  express.sequence = sequence;
  express.clipped = load_acquire(order.header->clipped);
  express.launch_seconds = std::chrono::duration<double>(Clock::now() - began).count();
  return &order - express.orders;
}

int32_t watch(Fp4Express& express, bool is_idle) {
  auto until = Clock::now() + kSpinTime * is_idle;
  int32_t found = kNothing;
  do {
    if (collect_report(express) && is_idle) until = Clock::now() + kSpinTimeAfterLaunch;
    for (int index = 0; index < express.num_watched; ++index) {
      const auto& [header, seen, deferred] = express.watched[index];
      const uint64_t sequence = load_acquire(header->sequence);
      if (sequence == *seen) continue;
      if (sequence == *deferred && load_acquire(header->on_host) != sequence) continue;
      const Fp4Order* const order = is_idle ? order_for(express, header) : nullptr;
      if (!order) return kCallWithoutOrder;
      found = kCallWithoutOrder;  // That stands if the running launch does not end in time.
      if (express.is_running) continue;
      const int32_t launched = launch(express, *order, sequence);
      if (launched != kLaunchFailed) *seen = sequence;
      return launched;
    }
  } while (Clock::now() < until);
  return found;
}

}  // namespace
}  // namespace fp4

int32_t fp4_watch(Fp4Express* express, bool is_idle) { return fp4::watch(*express, is_idle); }
