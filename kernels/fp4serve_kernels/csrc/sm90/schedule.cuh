// This extends the tile scheduler with the tile costs that stream_k.h needs.
#pragma once

#include "common/tile_scheduler.cuh"
#include "sm90/stream_k.h"

namespace fp4::sm90 {

// The schedule lives in shared memory.
template <class Tiling, int kThreads, int kStageK>
class Schedule {
 public:
  struct Options {  // The host sets these for each launch.
    Tiling tiling;
    int prefetch_stages;  // A CTA prefetches this many stages of weights into L2.
  };

  // Presents one launch's schedule in the form that StreamK reads.
  struct Groups {
    const Schedule& schedule;
    const LaunchParams& launch;
    Tiling tiling;

    __device__ int count() const { return launch.num_groups; }
    __device__ int first_tile(int group) const { return schedule.tiles_.first_tile(group); }
    __device__ Tile tile(int index) const { return schedule.tiles_.tile(launch, index, tiling); }

    // A single wave does not use stream-K, and its costs are not computed.
    __device__ bool is_single_wave() const { return first_tile(count()) <= gridDim.x; }

    __device__ double cost_before(int group) const { return schedule.costs_.before(group); }
    __device__ TileCost tile_cost(int group) const {
      return {stages_of(launch.problem_of(group)), schedule.per_stage_[group]};
    }

    // A whole warp must call this.
    __device__ double max_tile_cost() const {
      uint32_t max_cost = 0;
#pragma unroll 1
      for (int first = 0; first < count(); first += kWarpSize)
        max_cost = max(max_cost,
                       tile_cost(min(first + int(threadIdx.x % kWarpSize), count() - 1)).total());
      return __reduce_max_sync(~0u, max_cost);
    }
  };

  __device__ static int stages_of(const Problem& problem) {
    return ceil_div<unsigned>(problem.k, kStageK);
  }

  // The whole CTA must call this. It ends with a barrier.
  __device__ __forceinline__ void plan(const LaunchParams& launch, Tiling tiling) {
    tiles_.plan(launch, tiling);
    const Groups groups{*this, launch, tiling};
    if (groups.is_single_wave()) return;
    costs_.fill(launch.num_groups, [&](int group) {
      const int tiles = groups.first_tile(group + 1) - groups.first_tile(group);
      per_stage_[group] = tiles ? TileCost::wgmma_cycles(tiling.height(tiles_.rows_of(group))) : 0;
      return double(tiles) * groups.tile_cost(group).total();
    });
  }

  // Each thread of the CTA checks some of the group sizes. A size that was clamped counts as
  // changed.
  __device__ __forceinline__ bool sizes_changed(const LaunchParams& launch) const {
    bool changed = false;
#pragma unroll
    for (int first = 0; first < kMaxGroups; first += kThreads) {
      const int group = first + threadIdx.x;
      if (launch.device_sizes && group < launch.num_groups)  // L1 may hold the old sizes.
        changed |= __ldcg(launch.device_sizes + group) != tiles_.rows_of(group);
    }
    return changed;
  }

  __device__ int covered_rows(const LaunchParams& launch) const {
    return tiles_.covered_rows(launch);
  }

 private:
  TileScheduler<Tiling, kThreads> tiles_;
  PrefixSums<double, kThreads> costs_;
  uint8_t per_stage_[kMaxGroups];
};

}  // namespace fp4::sm90
