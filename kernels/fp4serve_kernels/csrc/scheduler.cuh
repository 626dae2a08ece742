// The persistent tile scheduler. Every CTA works out the same numbering of tiles from the group
// sizes, on the device. Workers, which are CTAs or pairs of them, take the tiles in turn.
#pragma once

#include "scan.cuh"

namespace fp4 {

struct Tile : Extent {  // `row` counts from the start of the problem
  const Problem* problem;
  int expert;
  int group_row, group_rows;  // where its group starts, and its size

  // Its place in Problem::token_scales.
  __device__ int scale_tile() const {
    return first_scale_tile(group_row, expert - problem->first_expert) +
           (row - group_row) / kScaleTileRows;
  }
  __device__ int row_in_scale_tile() const { return (row - group_row) % kScaleTileRows; }
};

// Lives in shared memory. Tiles cover each group's rows by `kWidth` columns.
template <class Tiling, int kThreads, int32_t Fp4Problem::* kWidth = &Fp4Problem::n>
class Scheduler {
 public:
  // Run by the whole CTA; ends with a barrier. Sizes from the device are unchecked, so negative
  // ones count as 0 and groups stop at the last row.
  __device__ void plan(const Launch& launch, Tiling tiling = {}) {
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
  __device__ int covered_rows(const Launch& launch) const {
    return rows_.before(launch.num_groups);
  }

  __device__ int rows_of(int group) const { return rows_.before(group + 1) - rows_.before(group); }

  // The part of a group that `extent`, which counts from the group's first row, marks.
  __device__ __forceinline__ Tile part_of(int group, const Problem& problem, Extent extent) const {
    const int group_row = rows_.before(group) - problem.first_row;
    extent.row += group_row;
    return {extent, &problem, problem.first_expert + group - problem.first_group, group_row,
            rows_of(group)};
  }

  // Given the number of groups, it is the number of tiles.
  __device__ int first_tile(int group) const { return tiles_.before(group); }

  __device__ __forceinline__ Tile tile(const Launch& launch, int index, Tiling tiling = {}) const {
    const int group = find_range(launch.num_groups, index, [&](int i) { return first_tile(i); });
    const Problem& problem = launch.problem_of(group);
    return part_of(group, problem,
                   tiling.locate(index - first_tile(group), rows_of(group), problem.*kWidth));
  }

  template <int kTileCtas = 1, class Visit>
  __device__ __forceinline__ void for_each_tile(const Launch& launch, Visit visit) const {
    const int worker = blockIdx.x / kTileCtas, workers = gridDim.x / kTileCtas;
    for (int index = worker; index < first_tile(launch.num_groups); index += workers)
      visit(tile(launch, index));
  }

 private:
  PrefixSums<unsigned, kThreads> rows_, tiles_;
};

}  // namespace fp4
