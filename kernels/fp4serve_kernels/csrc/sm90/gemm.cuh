// The Hopper kernel: persistent, warp-specialised, TMA and wgmma. Its warps have three roles.
//
//   dispatch.cuh                     copy.cuh                          consume.cuh
//   for each leg:
//     wait retired[o]  <---------------------------------------------  arrive, after the epilogue
//     write it; posted[o]  ------->  wait  ------------------------->  wait
//                                    for each stage:
//                                      wait empty[s]  <--------------  arrive, after the wgmmas
//                                      the bytes complete full[s]  ->  wait; decode; wgmma
//     load terms; described[o]  ------------------------------------>  wait; epilogue
//     wait copied  <---------------  arrive
//
// The ring keeps turning across legs, so the next one's first stages load during an epilogue.
// Every lane that reads or writes arrives for itself. One that spoke for its warp would be no
// quicker, and racecheck would report the accesses of the other 31.
#pragma once

#include "host/launch_config.h"
#include "sm90/consume.cuh"
#include "sm90/copy.cuh"
#include "sm90/dispatch.cuh"

namespace fp4::sm90 {

constexpr int kConsumerRegisters = 224, kProducerRegisters = 56;

// A warp sets up one barrier at a time, slowly. So all share them, but the first, which has group
// sizes to read.
template <class C>
__device__ __forceinline__ void init_barriers(typename C::Shared& shared, int warp) {
  constexpr int kHelpers = C::kThreads / kWarpSize - 1;
  if (warp == 0 || !ptx::elect_one()) return;
#pragma unroll
  for (int first = 0; first < C::kStages + C::kOrders; first += kHelpers) {
    const int stage = first + warp - 1, order = stage - C::kStages;
    if (stage < C::kStages) {
      shared.full[stage].init(1);  // a copier, announcing its bytes
      shared.empty[stage].init(C::kConsumerWarps * kWarpSize);
      if (stage == 0) shared.copied.init(kCopiers * kWarpSize);
    } else if (order < C::kOrders) {
      shared.orders[order].posted.init(1);
      shared.orders[order].described.init(kWarpSize);
      shared.orders[order].retired.init(C::kConsumerWarps * kWarpSize);
    }
  }
  ptx::fence_mbarrier_init();
}

// All of this overlaps the end of the launch before. That may still be writing the group sizes, so
// they are read again once it has ended. A table in scratch memory cannot be read early at all.
template <class C>
__device__ __forceinline__ void plan_ahead(const Launch& launch, typename C::Tiles tiling,
                                           typename C::Shared& shared, Dispatcher<C>& dispatcher,
                                           int producer) {
  if (launch.spilled_table) ptx::griddepcontrol_wait();
  constexpr int kSectorBytes = 32,
                kSectors = (sizeof(Problem) - 2 * sizeof(CUtensorMap)) / kSectorBytes;
  ptx::prefetch_l1(reinterpret_cast<const char*>(launch.problems()) +
                   threadIdx.x % kSectors * kSectorBytes);
  if (producer == 1 && !launch.spilled_table && ptx::elect_one()) {
    ptx::prefetch_tensormap(launch.problems()->tokens_map);
    ptx::prefetch_tensormap(launch.problems()->few_tokens_map);
  }
  if (threadIdx.x == 0) shared.is_stale = false;
#pragma unroll 1
  for (bool again = false;; again = true) {
    shared.schedule.plan(launch, tiling);
    if (producer == kCopiers) dispatcher.prepare();
    follow_launch();
    // After __syncthreads_or, ptxas would keep the consumers' loops off the uniform datapath.
    if (shared.schedule.sees_a_change(launch)) shared.is_stale = true;
    __syncthreads();
    if (!shared.is_stale || again) return;
    __threadfence();  // empties L1
  }
}

template <class C, Fp4Type kType>
__global__ void __launch_bounds__(C::kThreads, 1)
    gemm(const __grid_constant__ typename C::Plan::Rules rules,
         const __grid_constant__ Exchange exchange, const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  const int warp = ptx::uniform(threadIdx.x / kWarpSize), producer = warp - C::kConsumerWarps;
  init_barriers<C>(shared, warp);
  Dispatcher<C> dispatcher(shared, launch, rules);
  plan_ahead<C>(launch, rules.tiling, shared, dispatcher, producer);
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  if (producer < 0) {
    if constexpr (C::kMovesRegisters) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<C, kType>(shared).run(exchange);
  } else {
    if constexpr (C::kMovesRegisters) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (producer < kCopiers) {
      Copier<C>(shared, producer).run(launch);
    } else {
      dispatcher.run(exchange);
    }
  }
}

}  // namespace fp4::sm90
