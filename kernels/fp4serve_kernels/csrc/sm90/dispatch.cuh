// The warp that walks the schedule, and tells the others what to do.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/config.cuh"

namespace fp4::sm90 {

template <class C>
class Dispatcher {
 public:
  __device__ __forceinline__ Dispatcher(typename C::Shared& shared, const Launch& launch,
                                        const typename C::Plan::Rules& rules)
      : shared_(shared),
        walk_(shared.schedule, launch, rules),
        chunks_ahead_(rules.stages_ahead * C::kStageChunks) {}

  // Writes the first order, and has L2 fetch its first weights. If the plan turns out to be stale,
  // neither does any harm.
  __device__ __forceinline__ void prepare() {
    Order& order = shared_.orders[0];
    walk_.start();
    write(order);
    if (order.leg.stages == 0 || !ptx::elect_one()) return;
    const Source source = order.source;
    const int end = min(source.first_chunk + chunks_ahead_, source.last_chunk + 1);
#pragma unroll 1
    for (int chunk = source.first_chunk; chunk < end; ++chunk)
      ptx::bulk_prefetch(source.weights_of(chunk), source.weight_bytes);
  }

  // It draws no ticket until the last leg has been copied, so tiles go to workers that are ready.
  __device__ __forceinline__ void run(const Exchange& exchange) {
    typename C::OrderCursor cursor;
    for (int parity = 0;; parity ^= 1) {
      Order& order = shared_.orders[cursor.slot];
      if (ptx::elect_one()) order.posted.arrive();
      if (ptx::uniform(order.leg.stages) == 0) return;
      describe(order);

      walk_.advance(exchange, [&] { shared_.copied.wait(parity); });
      cursor.advance();
      shared_.orders[cursor.slot].retired.wait(cursor.parity ^ 1);
      write(shared_.orders[cursor.slot]);
      shared_.copied.wait(parity);
      __syncwarp();
    }
  }

 private:
  using Order = typename C::Order;

  __device__ __forceinline__ void write(Order& order) const {
    const Leg leg = walk_.leg();
    __syncwarp();
    if (ptx::elect_one()) {
      order.leg = leg;
      if (leg.stages)
        order.source = Source(leg.tile, leg.first_stage * C::kStageChunks, C::kStrips);
    }
    __syncwarp();
  }

  // These loads would otherwise hold up the epilogue, one after another.
  __device__ __forceinline__ static void describe(Order& order) {
    if (!order.leg.gives) {
      const Tile tile = order.leg.tile;
      const Destination to(tile);
      const int lane = threadIdx.x % kWarpSize;
      if (lane == 0) order.destination = to;
#pragma unroll 2
      for (int token = lane; token < tile.rows; token += kWarpSize)
        order.row_scales[token] = to.terms.of_row(tile.row + token);
    }
    order.described.arrive();
  }

  typename C::Shared& shared_;
  Walk<typename C::Plan> walk_;
  const int chunks_ahead_;
};

}  // namespace fp4::sm90
