// The host's side of one instance of the kernel.
#pragma once

#include <random>

#include "kernels/kernels.h"
#include "sm90/gemm.cuh"

namespace fp4::sm90 {

// Of exchange.cuh. It is drawn at random so that no caller's data can leave it in memory.
inline uint64_t password() {
  static const uint64_t drawn = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>(1)(source);
  }();
  return drawn;
}

template <class C, Fp4Type kType>
class Launcher {
 public:
  static Variant variant() {
    return {{C::kTeams > 1 ? "sm90-split" : "sm90", kFragments, kType, C::kMaxTokens, C::kColumns,
             /*tile_ctas=*/1, /*workers=*/0, C::kGates},
            /*only_capability=*/90,
            kManyTokens,
            load,
            start,
            workspace_bytes};
  }

 private:
  using Shared = typename C::Shared;

  static int load(int multiprocessors) {
    set_attribute(gemm<C, kType>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    set_attribute(gemm<C, kType>, cudaFuncAttributePreferredSharedMemoryCarveout,
                  cudaSharedmemCarveoutMaxShared);  // the same for every instance
    return multiprocessors;
  }

  // No tile should outlast a worker's share of the launch, since only one can work on it at a time.
  static typename C::Tiles tiling_for(const Job& job) {
    constexpr int kLeastRows = 32;
    constexpr int64_t kRowsOfAShortTile = 80;  // which take as long as only reading its weights
    int64_t rows = 0;
    for (const Fp4Problem& problem : job) {
      const int64_t at_least = kRowsOfAShortTile * smaller(problem.groups, problem.rows);
      rows += larger<int64_t>(problem.rows, at_least) * ceil_div(problem.n, C::kColumns);
    }
    const auto fitted = [](int64_t rows) {
      return int(smaller<int64_t>(round_up<int64_t>(rows, kRowStep), C::kMaxTokens));
    };
    const int each = fitted(larger<int64_t>(ceil_div<int64_t>(rows, job.call.workers), kLeastRows));
    // Somewhat taller ones are quicker than a relay, if they are sure to make a single wave.
    for (int taller = each, most = fitted(each * 4 / 3); taller <= most; taller += kRowStep) {
      if (fits_one_wave(job, taller)) return {taller};
    }
    return {each};
  }

  static bool fits_one_wave(const Job& job, int tile_rows) {
    int64_t tiles = 0;
    for (const Fp4Problem& problem : job) {
      tiles += int64_t(most_tiles_down(problem.rows, problem.groups, tile_rows)) *
               ceil_div(problem.n, C::kColumns);
    }
    return tiles <= job.call.workers;
  }

  // Prefetching keeps memory busy while a launch starts, but delays its first stage. So it goes
  // far only where memory sets the pace: with few rows, and nearly every SM at work.
  static int stages_ahead(const Job& job, int workers) {
    if (job.launch.num_rows > kManyTokens * job.launch.num_groups) return 3;
    return 10 * workers >= 9 * job.call.workers ? 16 : 5;
  }

  static int baton_bytes(const Job& job, typename C::Tiles tiling) {
    const int rows = smaller(tiling.max_rows, job.launch.num_rows);
    return Exchange::baton_size(C::kWarpFragments, round_up(rows, kRowStep));
  }

  // None if every tile is sure to have a worker to itself.
  static int64_t workspace_bytes(const Job& job) {
    const auto tiling = tiling_for(job);
    if (fits_one_wave(job, tiling.max_rows)) return 0;
    const int64_t batons = job.call.workers * C::kConsumerWarps;
    return sizeof(Tickets) + batons * baton_bytes(job, tiling);
  }

  static void start(const Variant&, const Job& job) {
    const auto tiling = tiling_for(job);
    const int workers = job.workers_for(tiling.max_rows, C::kColumns, job.call.workers);
    const typename C::Plan::Rules rules{tiling, stages_ahead(job, workers)};
    const Exchange exchange{reinterpret_cast<Tickets*>(job.workspace), password(),
                            baton_bytes(job, tiling)};
    LaunchConfig(workers, C::kThreads, sizeof(Shared), job.stream())
        .early(true)
        .launch("launching the GEMM", gemm<C, kType>, rules, exchange, job.launch);
  }
};

}  // namespace fp4::sm90
