// This is the persistent tile scheduler. Every CTA derives the same numbering of tiles from the
// group sizes, on the device. CTAs, or pairs of them, take the tiles round-robin.
#pragma once

#include "common/scan.cuh"

namespace fp4 {

struct Tile : TileCoord {  // `row` counts from the start of the problem.
  const Problem* problem;
  int expert;
  int group_row, group_rows;  // These are the first row and the size of the tile's group.

  // These two locate the tile's scales in Problem::token_scales.
  __device__ int scale_tile() const {
    return first_scale_tile(group_row, expert - problem->first_expert) +
           (row - group_row) / kScaleTileRows;
  }
  __device__ int row_in_scale_tile() const { return (row - group_row) % kScaleTileRows; }
};

// The scheduler lives in shared memory. Its tiles cover each group's rows by `kWidth` columns.
template <class Tiling, int kThreads, int32_t Fp4Problem::* kWidth = &Fp4Problem::n>
class TileScheduler {
 public:
  // The whole CTA must call this. It ends with a barrier. Sizes on the device are unchecked, so a
  // negative size counts as 0, and groups are clamped to the last row.
  __device__ void plan(const LaunchParams& launch, Tiling tiling = {}) {
    const unsigned limit = launch.num_rows;
    rows_.fill(
        launch.num_groups,
        [&](int group) { return min(unsigned(max(launch.group_sizes()[group], 0)), limit); },
        [=](unsigned a, unsigned b) { return min(a + b, limit); });
    tiles_.fill(launch.num_groups, [&](int group) {
      return tiling.count(rows_of(group), launch.problem_of(group).*kWidth);
    });
  }

  // The rows from here to the end belong to no group.
  __device__ int covered_rows(const LaunchParams& launch) const {
    return rows_.before(launch.num_groups);
  }

  __device__ int rows_of(int group) const { return rows_.before(group + 1) - rows_.before(group); }

  // Returns the tile at `coord`, whose row counts from the start of the group.
  __device__ __forceinline__ Tile tile_at(int group, const Problem& problem,
                                          TileCoord coord) const {
    const int group_row = rows_.before(group) - problem.first_row;
    coord.row += group_row;
    return {coord, &problem, problem.first_expert + group - problem.first_group, group_row,
            rows_of(group)};
  }

  // first_tile(num_groups) is the number of tiles.
  __device__ int first_tile(int group) const { return tiles_.before(group); }

  __device__ __forceinline__ Tile tile(const LaunchParams& launch, int index,
                                       Tiling tiling = {}) const {
    const int group = find_range(launch.num_groups, index, [&](int i) { return first_tile(i); });
    const Problem& problem = launch.problem_of(group);
    return tile_at(group, problem,
                   tiling.locate(index - first_tile(group), rows_of(group), problem.*kWidth));
  }

  template <int kTileCtas = 1, class Visit>
  __device__ __forceinline__ void for_each_tile(const LaunchParams& launch, Visit visit) const {
    const int first = blockIdx.x / kTileCtas, stride = gridDim.x / kTileCtas;
    for (int index = first; index < first_tile(launch.num_groups); index += stride)
      visit(tile(launch, index));
  }

 private:
  PrefixSums<unsigned, kThreads> rows_, tiles_;
};

}  // namespace fp4
