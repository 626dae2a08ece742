// The tile scheduler, with the costs that shares.h needs.
#pragma once

#include "scheduler.cuh"
#include "sm90/shares.h"

namespace fp4::sm90 {

// Lives in shared memory.
template <class Tiling, int kThreads, int kStageDepth>
class Schedule {
 public:
  struct Rules {  // which the host sets for each launch
    Tiling tiling;
    int stages_ahead;  // whose weights L2 fetches before a worker starts
  };

  // The schedule of one launch.
  struct Groups {
    const Schedule& schedule;
    const Launch& launch;
    Tiling tiling;

    __device__ int count() const { return launch.num_groups; }
    __device__ int first_tile(int group) const { return schedule.tiles_.first_tile(group); }
    __device__ Tile tile(int index) const { return schedule.tiles_.tile(launch, index, tiling); }

    // Then nothing is shared out, and there are no costs.
    __device__ bool have_a_tile_each() const { return first_tile(count()) <= gridDim.x; }

    __device__ double cost_before(int group) const { return schedule.costs_.before(group); }
    __device__ TileCost tile_cost(int group) const {
      return {stages_of(launch.problem_of(group)), schedule.per_stage_[group]};
    }

    // Run by a warp.
    __device__ double dearest() const {
      uint32_t most = 0;
#pragma unroll 1
      for (int first = 0; first < count(); first += kWarpSize)
        most = max(most, tile_cost(min(first + int(threadIdx.x % kWarpSize), count() - 1)).total());
      return __reduce_max_sync(~0u, most);
    }
  };

  __device__ static int stages_of(const Problem& problem) {
    return ceil_div<unsigned>(problem.k, kStageDepth);
  }

  // Run by the whole CTA; ends with a barrier.
  __device__ __forceinline__ void plan(const Launch& launch, Tiling tiling) {
    tiles_.plan(launch, tiling);
    const Groups groups{*this, launch, tiling};
    if (groups.have_a_tile_each()) return;
    costs_.fill(launch.num_groups, [&](int group) {
      const int tiles = groups.first_tile(group + 1) - groups.first_tile(group);
      per_stage_[group] = tiles ? TileCost::of_height(tiling.height(tiles_.rows_of(group))) : 0;
      return double(tiles) * groups.tile_cost(group).total();
    });
  }

  // Each thread of the CTA looks at some of the sizes. Those that were clamped count as changed.
  __device__ __forceinline__ bool sees_a_change(const Launch& launch) const {
    bool changed = false;
#pragma unroll
    for (int first = 0; first < kMaxGroups; first += kThreads) {
      const int group = first + threadIdx.x;
      if (launch.device_sizes && group < launch.num_groups)  // L1 may hold the old ones
        changed |= __ldcg(launch.device_sizes + group) != tiles_.rows_of(group);
    }
    return changed;
  }

  __device__ int covered_rows(const Launch& launch) const { return tiles_.covered_rows(launch); }

 private:
  Scheduler<Tiling, kThreads> tiles_;
  PrefixSums<double, kThreads> costs_;
  uint8_t per_stage_[kMaxGroups];
};

}  // namespace fp4::sm90
