// This is the host code that launches one instance of the kernel.
#pragma once

#include <random>

#include "host/kernels.h"
#include "sm90/gemm.cuh"

namespace fp4::sm90 {

// Returns the value that sets a flag in workspace.cuh. It is random, so that no caller's data can
// leave it in memory.
inline uint64_t nonce() {
  static const uint64_t value = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>(1)(source);
  }();
  return value;
}

template <class C, Fp4Type kType>
class Launcher {
 public:
  static KernelEntry kernel_entry() {
    return {{C::kSplitK > 1 ? "sm90-split" : "sm90", kFragments, kType, C::kMaxTokens, C::kTileN,
             /*tile_ctas=*/1, /*max_resident_ctas=*/0, C::kFusesSwiglu},
            /*only_capability=*/90,
            kManyTokens,
            load,
            run,
            workspace_bytes};
  }

 private:
  using Shared = typename C::Shared;

  static int load(int multiprocessors) {
    set_attribute(gemm<C, kType>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    set_attribute(gemm<C, kType>, cudaFuncAttributePreferredSharedMemoryCarveout,
                  cudaSharedmemCarveoutMaxShared);  // Every instance uses the same carveout.
    return multiprocessors;
  }

  // Picks the tile height. Only one CTA at a time can work on a tile, so no tile should take longer
  // than a CTA's even part of the launch.
  static typename C::Tiles tiling_for(const GemmJob& job) {
    // Just reading a tile's weights takes as long as multiplying this many rows.
    constexpr int64_t kMemoryBoundRows = 80;
    constexpr int64_t kMinTileRows = 32;  // Tiles are cut no shorter to give every SM one.
    int64_t rows = 0;
    for (const Fp4Problem& problem : job) {
      const int64_t min_rows = kMemoryBoundRows * min_of(problem.groups, problem.rows);
      rows += max_of<int64_t>(problem.rows, min_rows) * ceil_div(problem.n, C::kTileN);
    }
    const auto fitted = [](int64_t rows) {
      return int(min_of<int64_t>(round_up<int64_t>(rows, kRowStep), C::kMaxTokens));
    };
    const int even =
        fitted(max_of(ceil_div<int64_t>(rows, job.call.max_resident_ctas), kMinTileRows));
    // Somewhat taller tiles are faster than a stream-K fix-up, if they are sure to fit in one wave.
    for (int taller = even, tallest = fitted(even * 4 / 3); taller <= tallest; taller += kRowStep) {
      if (fits_one_wave(job, taller)) return {taller};
    }
    return {even};
  }

  static bool fits_one_wave(const GemmJob& job, int tile_rows) {
    int64_t tiles = 0;
    for (const Fp4Problem& problem : job) {
      tiles += int64_t(max_tiles_m(problem.rows, problem.groups, tile_rows)) *
               ceil_div(problem.n, C::kTileN);
    }
    return tiles <= job.call.max_resident_ctas;
  }

  // Prefetching keeps memory busy while a launch starts, but delays its first stage. It therefore
  // goes far only if the launch is memory-bound, with few rows and nearly every SM at work.
  static int prefetch_stages(const GemmJob& job, int ctas) {
    if (job.launch.num_rows > kManyTokens * job.launch.num_groups) return 3;
    return 10 * ctas >= 9 * job.call.max_resident_ctas ? 16 : 5;
  }

  static int partial_bytes(const GemmJob& job, typename C::Tiles tiling) {
    const int rows = min_of(tiling.max_rows, job.launch.num_rows);
    return Workspace::partial_size(C::kWarpFragments, round_up(rows, kRowStep));
  }

  // No workspace is needed if every tile is sure to have its own CTA.
  static int64_t workspace_bytes(const GemmJob& job) {
    const auto tiling = tiling_for(job);
    if (fits_one_wave(job, tiling.max_rows)) return 0;
    const int64_t partials = job.call.max_resident_ctas * C::kConsumerWarps;
    return sizeof(TileCounter) + partials * partial_bytes(job, tiling);
  }

  static void run(const KernelEntry&, const GemmJob& job) {
    const auto tiling = tiling_for(job);
    const int ctas = job.grid_size(tiling.max_rows, C::kTileN, job.call.max_resident_ctas);
    const typename C::Plan::Options options{tiling, prefetch_stages(job, ctas)};
    const Workspace workspace{reinterpret_cast<TileCounter*>(job.workspace), nonce(),
                              partial_bytes(job, tiling)};
    LaunchConfig(ctas, C::kThreads, sizeof(Shared), job.stream())
        .pdl(true)
        .launch("launching the GEMM", gemm<C, kType>, options, workspace, job.launch);
  }
};

}  // namespace fp4::sm90
