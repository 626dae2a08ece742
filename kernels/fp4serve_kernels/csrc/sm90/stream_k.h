// Stream-K divides a launch's work among its CTAs. It is plain C++, so that a CPU test can run it.
//
// Whole tiles would leave some CTAs idle in the last wave. The last tiles are therefore laid end to
// end by cost, and cut into an equal range for each CTA:
//
//   tiles    |------ 0 ------|------ 1 ------|------ 2 ------|------ 3 ------|
//   ranges   |------ CTA 0 -------|------ CTA 1 -------|------- CTA 2 -------|
//
// A tile that is split gets an ordered fix-up. A CTA works through its range backwards. It thus
// starts with the head of a tile, whose partial accumulators it stores, and ends with the tail of a
// tile, whose partial accumulators were stored long before. It continues from those instead of
// adding to them afterwards, so where a tile is split changes no bit of its result.
#pragma once

#include <math.h>
#include <stdint.h>

#include "common/tiling.h"

namespace fp4::sm90 {

// Estimates the time of one of a group's tiles.
struct TileCost {
  // The epilogue takes about as long as this many stages.
  static constexpr int kEpilogueStages = 3;

  int stages;
  int per_stage;

  // Returns the cycles of one wgmma, as fitted on an H100.
  FP4_HOST_DEVICE static int wgmma_cycles(unsigned rows) {
    constexpr unsigned kMemoryBoundCycles = 42;
    const unsigned decode_bound_cycles = 34 + rows * 5 / 16, mma_bound_cycles = rows * 37 / 64;
    return max_of(max_of(kMemoryBoundCycles, decode_bound_cycles), mma_bound_cycles);
  }

  FP4_HOST_DEVICE uint32_t total() const { return uint32_t(stages + kEpilogueStages) * per_stage; }
};

constexpr int kTileEnd = INT32_MAX;  // This stands for a tile's number of stages.

// Marks the point before one stage of a tile.
struct SplitPoint {
  int tile, stage;
};

// Holds one CTA's stream-K range, which it works through from `to` back to `from`.
struct StreamKRange {
  SplitPoint from, to;

  FP4_HOST_DEVICE int last_tile() const { return to.stage ? to.tile : to.tile - 1; }
  FP4_HOST_DEVICE int first_stage(int tile) const { return tile == from.tile ? from.stage : 0; }
  FP4_HOST_DEVICE int end_stage(int tile) const { return tile == to.tile ? to.stage : kTileEnd; }
};

// `Groups` has count(), first_tile(group), tile_cost(group) and cost_before(group). first_tile and
// cost_before return totals when given count(). Costs are whole numbers, held in doubles because a
// GPU divides those much faster than 64-bit integers.
template <class Groups>
class StreamK {
 public:
  FP4_HOST_DEVICE explicit StreamK(const Groups& groups) : groups_(groups) {}

  // Stream-K ranges read their operands out of step with each other, which L2 hides only for so
  // long, and they cannot favour the CTAs that memory serves sooner. A long launch therefore starts
  // with at least one data-parallel wave of whole tiles.
  FP4_HOST_DEVICE bool starts_data_parallel(int ctas, double max_tile_cost) const {
    constexpr float kMaxStreamKWaves = 2.5;  // This exceeds 2, so that a wave is left for stream-K.
    return groups_.cost_before(groups_.count()) > kMaxStreamKWaves * ctas * max_tile_cost;
  }

  // No range is shorter than `max_tile_cost`, or a CTA would have to wait for a partial
  // accumulator.
  FP4_HOST_DEVICE void partition(int ctas, double max_tile_cost) {
    const Groups& groups = groups_;
    data_parallel_tiles_ = start_ = 0;
    const int count = groups.count(), tiles = groups.first_tile(count);
    const double total = groups.cost_before(count), wave = ctas * max_tile_cost;
    if (starts_data_parallel(ctas, max_tile_cost)) {
      const bool ends_full = 4 * ((tiles - 1) % ctas) >= 3 * ctas;
      data_parallel_tiles_ = ends_full ? tiles : at(total - wave).tile / ctas * ctas;
      const int group =
          find_range(count, data_parallel_tiles_, [&](int i) { return groups.first_tile(i); });
      const double within = data_parallel_tiles_ - groups.first_tile(group);
      start_ = groups.cost_before(group) + within * groups.tile_cost(group).total();
    }
    length_ = max_of(ceil((total - start_) / ctas), max_tile_cost);
  }

  // Returns the number of whole tiles before the first range. Each goes to whichever CTA is free.
  FP4_HOST_DEVICE int data_parallel_tiles() const { return data_parallel_tiles_; }

  // Returns where a range starts, which is also where the previous one ends.
  FP4_HOST_DEVICE SplitPoint start_of(int range) const { return at(start_ + range * length_); }

 private:
  // A tile's head with fewer stages is not worth a fix-up.
  static constexpr int kMinSplitStages = 3;

  FP4_HOST_DEVICE SplitPoint at(double cost) const {
    const int count = groups_.count();
    if (cost >= groups_.cost_before(count)) return {groups_.first_tile(count), 0};
    const int group = find_range(count, cost, [&](int i) { return groups_.cost_before(i); });
    const TileCost each = groups_.tile_cost(group);
    const double tiles = (cost - groups_.cost_before(group)) / each.total();
    const int tile = groups_.first_tile(group) + int(tiles);
    const int stage = (tiles - int(tiles)) * (each.stages + TileCost::kEpilogueStages);
    if (stage < kMinSplitStages) return {tile, 0};
    return stage >= each.stages ? SplitPoint{tile + 1, 0} : SplitPoint{tile, stage};
  }

  const Groups groups_;
  int data_parallel_tiles_;
  double start_, length_;
};

}  // namespace fp4::sm90
