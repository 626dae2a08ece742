// How a launch's work is shared among its workers. Plain C++, so that a CPU test can walk it.
//
// Whole tiles would leave some workers idle in the last wave. So the last tiles are laid end to
// end by cost, and cut into an equal share for each worker. A tile that is cut is run as a relay:
//
//   tiles    |------ 0 ------|------ 1 ------|------ 2 ------|------ 3 ------|
//   shares   |----- worker 0 -----|----- worker 1 -----|----- worker 2 ------|
//
// A worker takes its tiles from last to first. It thus starts with the head of a tile, whose sums
// it hands on, and ends with the tail of one, whose sums have long been waiting for it. Since the
// taker carries on from those sums, where a tile is cut changes no bit of its result.
#pragma once

#include <math.h>
#include <stdint.h>

#include "tiling.h"

namespace fp4::sm90 {

// The time of one of a group's tiles.
struct TileCost {
  static constexpr int kEpilogueStages = 3;  // which take about as long as storing the results

  int stages;
  int per_stage;

  // Fitted on an H100, in cycles for each wgmma. A short tile waits for memory and for decoding.
  FP4_HOST_DEVICE static int of_height(unsigned rows) {
    return larger(larger(42u, 34 + rows * 5 / 16), rows * 37 / 64);
  }

  FP4_HOST_DEVICE uint32_t total() const { return uint32_t(stages + kEpilogueStages) * per_stage; }
};

constexpr int kToTheEnd = INT32_MAX;  // in place of a tile's number of stages

// The point before a stage of a tile.
struct Cut {
  int tile, stage;
};

// A worker's tiles from the end of its share back to the start.
struct Share {
  Cut from, to;

  FP4_HOST_DEVICE int last_tile() const { return to.stage ? to.tile : to.tile - 1; }
  FP4_HOST_DEVICE int first_stage(int tile) const { return tile == from.tile ? from.stage : 0; }
  FP4_HOST_DEVICE int end_stage(int tile) const { return tile == to.tile ? to.stage : kToTheEnd; }
};

// `Groups` has count(), first_tile(group), tile_cost(group), and cost_before(group). The second and
// last also take count(), for their totals. Costs are whole numbers, held in doubles because a GPU
// divides those much faster than long integers.
template <class Groups>
class Shares {
 public:
  FP4_HOST_DEVICE explicit Shares(const Groups& groups) : groups_(groups) {}

  // Shares read their operands out of step with each other, which L2 hides only for so long, and
  // they cannot favour the workers that memory serves sooner. So a long launch starts with a wave
  // or more of whole tiles.
  FP4_HOST_DEVICE bool start_whole(int workers, double dearest) const {
    constexpr float kMostWaves = 2.5;  // over 2, so that a wave is left to share out
    return groups_.cost_before(groups_.count()) > kMostWaves * workers * dearest;
  }

  // `dearest` is the cost of the dearest tile. No share is shorter, or its taker would wait.
  FP4_HOST_DEVICE void divide(int workers, double dearest) {
    const Groups& groups = groups_;
    whole_ = start_ = 0;
    const int count = groups.count(), tiles = groups.first_tile(count);
    const double total = groups.cost_before(count), wave = workers * dearest;
    if (start_whole(workers, dearest)) {
      const bool ends_full = 4 * ((tiles - 1) % workers) >= 3 * workers;
      whole_ = ends_full ? tiles : at(total - wave).tile / workers * workers;
      const int group = find_range(count, whole_, [&](int i) { return groups.first_tile(i); });
      const double within = whole_ - groups.first_tile(group);
      start_ = groups.cost_before(group) + within * groups.tile_cost(group).total();
    }
    length_ = larger(ceil((total - start_) / workers), dearest);
  }

  // The tiles before the first share, which go to whichever worker is free.
  FP4_HOST_DEVICE int whole_tiles() const { return whole_; }

  // Where a share starts, and the one before it ends.
  FP4_HOST_DEVICE Cut start_of(int share) const { return at(start_ + share * length_); }

 private:
  static constexpr int kShortestLeg = 3;  // in stages; a shorter one is not worth handing on

  FP4_HOST_DEVICE Cut at(double cost) const {
    const int count = groups_.count();
    if (cost >= groups_.cost_before(count)) return {groups_.first_tile(count), 0};
    const int group = find_range(count, cost, [&](int i) { return groups_.cost_before(i); });
    const TileCost each = groups_.tile_cost(group);
    const double tiles = (cost - groups_.cost_before(group)) / each.total();
    const int tile = groups_.first_tile(group) + int(tiles);
    const int stage = (tiles - int(tiles)) * (each.stages + TileCost::kEpilogueStages);
    if (stage < kShortestLeg) return {tile, 0};
    return stage >= each.stages ? Cut{tile + 1, 0} : Cut{tile, stage};
  }

  const Groups groups_;
  int whole_;
  double start_, length_;
};

}  // namespace fp4::sm90
