// The persistent tile scheduler. Every CTA works out the same numbering of tiles from the group
// sizes, on the device. Workers, which are CTAs or pairs of them, take the tiles in turn.
#pragma once

#include <cub/block/block_scan.cuh>

#include "launch.cuh"

namespace fp4 {

struct Tile : Extent {  // `row` counts from the start of the problem
  const Problem* problem;
  int expert;
  int group_row;  // where its group starts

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
  __device__ void plan(const Launch& launch) {
    const int first = threadIdx.x * kGroupsPerThread;
    const unsigned limit = launch.num_rows;
    unsigned ends[kGroupsPerThread];
    int widths[kGroupsPerThread];
#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i) {
      const bool real = first + i < launch.num_groups;
      ends[i] = real ? min(unsigned(max(launch.group_sizes()[first + i], 0)), limit) : 0;
      widths[i] = real ? launch.problem_of(first + i).*kWidth : 0;
    }
    Scan(scan_).InclusiveScan(ends, ends,
                              [=](unsigned a, unsigned b) { return min(a + b, limit); });
    publish(row_starts_, ends);

#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i)
      ends[i] = Tiling::count(rows_of(first + i), widths[i]);
    Scan(scan_).InclusiveSum(ends, ends);
    publish(tile_starts_, ends);
  }

  // The rows from here to the end belong to no group.
  __device__ int covered_rows(const Launch& launch) const { return row_starts_[launch.num_groups]; }

  __device__ int rows_of(int group) const { return row_starts_[group + 1] - row_starts_[group]; }

  // The part of a group that `extent`, which counts from the group's first row, marks.
  __device__ __forceinline__ Tile part_of(int group, const Problem& problem, Extent extent) const {
    const int group_row = row_starts_[group] - problem.first_row;
    extent.row += group_row;
    return {extent, &problem, problem.first_expert + group - problem.first_group, group_row};
  }

  template <int kTileCtas = 1, class Visit>
  __device__ __forceinline__ void for_each_tile(const Launch& launch, Visit visit) const {
    const int worker = blockIdx.x / kTileCtas, workers = gridDim.x / kTileCtas;
    for (int index = worker; index < tile_starts_[launch.num_groups]; index += workers) {
      const int group =
          find_range(launch.num_groups, index, [&](int i) { return tile_starts_[i]; });
      const Problem& problem = launch.problem_of(group);
      visit(part_of(group, problem,
                    Tiling::locate(index - tile_starts_[group], rows_of(group), problem.*kWidth)));
    }
  }

 private:
  static constexpr int kGroupsPerThread = ceil_div(kMaxGroups, kThreads);
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  __device__ static void publish(int* starts, const unsigned (&ends)[kGroupsPerThread]) {
    if (threadIdx.x == 0) starts[0] = 0;
#pragma unroll
    for (int i = 0; i < kGroupsPerThread; ++i)
      starts[threadIdx.x * kGroupsPerThread + i + 1] = ends[i];
    __syncthreads();
  }

  int row_starts_[kThreads * kGroupsPerThread + 1];
  int tile_starts_[kThreads * kGroupsPerThread + 1];
  typename Scan::TempStorage scan_;
};

}  // namespace fp4
