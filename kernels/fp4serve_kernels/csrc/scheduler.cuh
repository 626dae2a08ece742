// The persistent tile scheduler. Every CTA works out the same numbering of tiles from the group
// sizes, on the device, and takes every gridDim.x-th tile.
#pragma once

#include <cub/block/block_scan.cuh>

#include "launch.cuh"

namespace fp4 {

struct Tile : Extent {  // `row` counts from the start of the problem
  const Problem* problem;
  int expert;
};

// Lives in shared memory.
template <class Tiling, int kThreads>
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
      widths[i] = real ? launch.problem_of(first + i).n : 0;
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

  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Launch& launch, Visit visit) const {
    for (int index = blockIdx.x; index < tile_starts_[launch.num_groups]; index += gridDim.x) {
      const int group =
          find_range(launch.num_groups, index, [&](int i) { return tile_starts_[i]; });
      const Problem& problem = launch.problem_of(group);
      Extent extent = Tiling::locate(index - tile_starts_[group], rows_of(group), problem.n);
      extent.row += row_starts_[group] - problem.first_row;
      visit(Tile{extent, &problem, problem.first_expert + group - problem.first_group});
    }
  }

 private:
  static constexpr int kGroupsPerThread = ceil_div(kMaxGroups, kThreads);
  using Scan = cub::BlockScan<unsigned, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  __device__ int rows_of(int group) const { return row_starts_[group + 1] - row_starts_[group]; }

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
