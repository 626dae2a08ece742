// The Hopper kernel is persistent and warp-specialised, and uses TMA and wgmma. Its warps have
// three roles.
//
//   scheduler_warp.cuh               producer.cuh                      consumer.cuh
//   for each WorkTile:
//     wait work_empty[w]  <------------------------------------------  arrive, after the epilogue
//     write it; work_full[w]  ---->  wait  ------------------------->  wait
//                                    for each stage:
//                                      wait empty[s]  <--------------  arrive, after the wgmmas
//                                      the bytes complete full[s]  ->  wait; decode; wgmma
//     load scales; epilogue_full[w]  ------------------------------->  wait; epilogue
//     wait loads_issued  <---------  arrive
//
// The pipeline keeps running across work tiles, so the next tile's first stages load during an
// epilogue. Every lane that reads or writes arrives for itself. One arrival for the whole warp
// would be no faster, and racecheck would report the accesses of the other 31 lanes.
#pragma once

#include "host/launch_config.h"
#include "sm90/consumer.cuh"
#include "sm90/producer.cuh"
#include "sm90/scheduler_warp.cuh"

namespace fp4::sm90 {

constexpr int kConsumerRegisters = 224, kProducerRegisters = 56;

// A warp initialises barriers one at a time, slowly, so the warps share the work. Warp 0 is left
// out, because it has group sizes to read.
template <class C>
__device__ __forceinline__ void init_barriers(typename C::Shared& shared, int warp) {
  constexpr int kHelpers = C::kThreads / kWarpSize - 1;
  if (warp == 0 || !ptx::elect_one()) return;
#pragma unroll
  for (int first = 0; first < C::kStages + C::kWorkSlots; first += kHelpers) {
    const int stage = first + warp - 1, slot = stage - C::kStages;
    if (stage < C::kStages) {
      shared.full[stage].init(1);  // One producer arrives with its byte count.
      shared.empty[stage].init(C::kConsumerWarps * kWarpSize);
      if (stage == 0) shared.loads_issued.init(kProducerWarps * kWarpSize);
    } else if (slot < C::kWorkSlots) {
      shared.work_slots[slot].work_full.init(1);
      shared.work_slots[slot].epilogue_full.init(kWarpSize);
      shared.work_slots[slot].work_empty.init(C::kConsumerWarps * kWarpSize);
    }
  }
  ptx::fence_mbarrier_init();
}

// Under PDL, all of this overlaps the end of the previous launch. That launch may still be writing
// the group sizes, so they are read again once it has ended. A table that has spilled to scratch
// memory cannot be read early at all.
template <class C>
__device__ __forceinline__ void prologue(const LaunchParams& launch, typename C::Tiles tiling,
                                         typename C::Shared& shared,
                                         SchedulerWarp<C>& scheduler_warp, int producer) {
  if (launch.spilled_table) ptx::griddepcontrol_wait();
  constexpr int kSectorBytes = 32;
  constexpr int kSectors = (sizeof(Problem) - 2 * sizeof(CUtensorMap)) / kSectorBytes;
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
    if (producer == kProducerWarps) scheduler_warp.prepare();
    pdl_wait();
    // After __syncthreads_or, ptxas would keep the consumers' loops off the uniform datapath.
    if (shared.schedule.sizes_changed(launch)) shared.is_stale = true;
    __syncthreads();
    if (!shared.is_stale || again) return;
    __threadfence();  // This invalidates L1.
  }
}

template <class C, Fp4Type kType>
__global__ void __launch_bounds__(C::kThreads, 1)
    gemm(const __grid_constant__ typename C::Plan::Options options,
         const __grid_constant__ Workspace workspace, const __grid_constant__ LaunchParams launch) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  const int producer = warp - C::kConsumerWarps;
  init_barriers<C>(shared, warp);
  SchedulerWarp<C> scheduler_warp(shared, launch, options);
  prologue<C>(launch, options.tiling, shared, scheduler_warp, producer);
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  if (producer < 0) {
    if constexpr (C::kReallocatesRegisters) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<C, kType>(shared).run(workspace);
  } else {
    if constexpr (C::kReallocatesRegisters) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (producer < kProducerWarps) {
      ProducerWarp<C>(shared, producer).run(launch);
    } else {
      scheduler_warp.run(workspace);
    }
  }
}

}  // namespace fp4::sm90
