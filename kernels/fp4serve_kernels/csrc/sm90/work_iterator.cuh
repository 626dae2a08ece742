// A CTA claims whole tiles for as long as there are any, and then works through one stream-K range.
#pragma once

#include "ptx/warp.cuh"
#include "sm90/schedule.cuh"
#include "sm90/workspace.cuh"

namespace fp4::sm90 {

// A WorkTile is a run of one tile's stages. One with no stages marks the end of a CTA's work.
struct WorkTile {
  Tile tile;
  // If first_stage is not 0, it continues from the previous range's partial accumulators.
  int first_stage, stages;
  int range;
  bool is_partial;  // The tile's remaining stages belong to the next range.
};

// A whole warp runs the iterator.
template <class Plan>
class WorkIterator {
 public:
  __device__ __forceinline__ WorkIterator(const Plan& plan, const LaunchParams& launch,
                                          const typename Plan::Options& options)
      : groups_{plan, launch, options.tiling}, stream_k_(groups_) {}

  // This touches no global memory, and may be called again after the schedule is rebuilt.
  __device__ __forceinline__ void start() {
    index_ = blockIdx.x;
    claiming_ = false;
    if (groups_.is_single_wave()) return enter_tile();
    const double max_tile_cost = groups_.max_tile_cost();
    claiming_ = stream_k_.starts_data_parallel(ctas(), max_tile_cost);
    if (claiming_) return enter_tile();
    stream_k_.partition(ctas(), max_tile_cost);
    enter_range();
  }

  __device__ __forceinline__ WorkTile current() const {
    if (tile_ < range_.from.tile) return {};
    const Tile tile = groups_.tile(tile_);
    const int first = range_.first_stage(tile_), end = range_.end_stage(tile_);
    return {tile, first, min(end, Plan::stages_of(*tile.problem)) - first, index_, end != kTileEnd};
  }

  // This calls `before_claim` before it claims more work.
  template <class BeforeClaim>
  __device__ __forceinline__ void advance(const Workspace& workspace, BeforeClaim before_claim) {
    --tile_;
    if (!claiming_) return;
    const bool first = index_ < ctas();
    const bool is_leader = threadIdx.x % kWarpSize == 0;
    if (index_ == 0 && is_leader) workspace.init_counter();
    // The first tile did not need the partition, so it is computed only here.
    if (first) stream_k_.partition(ctas(), groups_.max_tile_cost());
    const int whole_tiles = stream_k_.data_parallel_tiles();
    before_claim();
    if (is_leader) index_ = workspace.claim(first, whole_tiles + ctas() - 1);
    index_ = ptx::uniform(index_);
    if (index_ < whole_tiles) return enter_tile();
    claiming_ = false;
    index_ -= whole_tiles;
    enter_range();
  }

 private:
  __device__ static int ctas() { return gridDim.x; }

  __device__ __forceinline__ void enter_tile() {
    range_ = {{index_}, {min(index_ + 1, groups_.first_tile(groups_.count()))}};
    tile_ = range_.last_tile();
  }

  __device__ __forceinline__ void enter_range() {
    // Two lanes find both ends at once.
    const SplitPoint point = stream_k_.start_of(index_ + threadIdx.x % 2);
    const auto of_lane = [&](int lane) {
      return SplitPoint{__shfl_sync(~0u, point.tile, lane), __shfl_sync(~0u, point.stage, lane)};
    };
    range_ = {of_lane(0), of_lane(1)};
    tile_ = range_.last_tile();
  }

  const typename Plan::Groups groups_;
  StreamK<typename Plan::Groups> stream_k_;
  bool claiming_;
  int index_;  // This numbers a whole tile while claiming, and afterwards the range.
  StreamKRange range_;
  int tile_;
};

}  // namespace fp4::sm90
