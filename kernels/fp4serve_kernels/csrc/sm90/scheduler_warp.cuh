// The scheduler warp iterates over the CTA's work, and passes each WorkTile to the other warps.
#pragma once

#include "ptx/tma.cuh"
#include "sm90/config.cuh"

namespace fp4::sm90 {

template <class C>
class SchedulerWarp {
 public:
  __device__ __forceinline__ SchedulerWarp(typename C::Shared& shared, const LaunchParams& launch,
                                           const typename C::Plan::Options& options)
      : shared_(shared),
        iterator_(shared.schedule, launch, options),
        prefetch_chunks_(options.prefetch_stages * C::kStageChunks) {}

  // Fills the first slot, and prefetches its first weights into L2. Both are harmless if the
  // schedule turns out to be stale.
  __device__ __forceinline__ void prepare() {
    WorkSlot& slot = shared_.work_slots[0];
    iterator_.start();
    write_work(slot);
    if (slot.work.stages == 0 || !ptx::elect_one()) return;
    const WeightSource source = slot.source;
    const int end = min(source.first_chunk + prefetch_chunks_, source.last_chunk + 1);
#pragma unroll 1
    for (int chunk = source.first_chunk; chunk < end; ++chunk)
      ptx::bulk_prefetch(source.weights_of(chunk), source.weight_bytes);
  }

  // The next tile is claimed only after the producers finish the current one, so that tiles go to
  // CTAs that are ready.
  __device__ __forceinline__ void run(const Workspace& workspace) {
    typename C::SlotState slot_state;
    for (int phase = 0;; phase ^= 1) {
      WorkSlot& slot = shared_.work_slots[slot_state.index];
      if (ptx::elect_one()) slot.work_full.arrive();
      if (ptx::uniform(slot.work.stages) == 0) return;
      load_epilogue_params(slot);

      iterator_.advance(workspace, [&] { shared_.loads_issued.wait(phase); });
      slot_state.advance();
      shared_.work_slots[slot_state.index].work_empty.wait(slot_state.phase ^ 1);
      write_work(shared_.work_slots[slot_state.index]);
      shared_.loads_issued.wait(phase);
      __syncwarp();
    }
  }

 private:
  using WorkSlot = typename C::WorkSlot;

  __device__ __forceinline__ void write_work(WorkSlot& slot) const {
    const WorkTile work = iterator_.current();
    __syncwarp();
    if (ptx::elect_one()) {
      slot.work = work;
      if (work.stages)
        slot.source = WeightSource(work.tile, work.first_stage * C::kStageChunks, C::kStrips);
    }
    __syncwarp();
  }

  // These dependent loads would otherwise delay the epilogue.
  __device__ __forceinline__ static void load_epilogue_params(WorkSlot& slot) {
    if (!slot.work.is_partial) {
      const EpilogueParams epilogue(slot.work.tile);
      if (threadIdx.x % kWarpSize == 0) slot.epilogue = epilogue;
      slot.scales.fill(epilogue);
    }
    slot.epilogue_full.arrive();
  }

  typename C::Shared& shared_;
  WorkIterator<typename C::Plan> iterator_;
  const int prefetch_chunks_;
};

}  // namespace fp4::sm90
