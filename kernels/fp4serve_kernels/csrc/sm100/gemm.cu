// The Blackwell kernel multiplies FP4 by FP4 on the block-scaled tensor cores. It is persistent,
// and TMA loads its operands.
//
// The MMA's M is always 128 rows for each CTA, but its N can be short. Configurations with few
// tokens in a tile therefore swap A and B, so that weights lie along M and tokens along N.
//
//   producer thread          MMA thread (in the leader CTA only)      four epilogue warps
//   wait empty[s] <--------- commit, after the stage's MMAs
//   copy 256 k to stage s
//   bytes fill full[s] ----> wait; scales to TMEM; four MMAs
//                            commit tmem_full[a], after the tile ---> wait; read accumulator a
//                            wait tmem_empty[a], before a tile <----- arrive; store the output
//
// There are two accumulators, so one tile's epilogue overlaps the next tile's MMAs.
//
// In a pair, each CTA loads 128 of the weight rows, half of the tokens and all of the tokens'
// scales, and receives the accumulators of its own weight rows. The leader multiplies the peer's
// tokens too, so a peer whose weight rows are all beyond N still does everything but store.
#include <type_traits>

#include "common/pipeline.cuh"
#include "host/persistent.h"
#include "ptx/grid.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "sm100/store.cuh"

namespace fp4::sm100 {
namespace {

constexpr int kLanes = 128;  // TMEM has this many lanes, which is also the M of one CTA's MMA.
constexpr int kEpilogueWarps = kLanes / kWarpSize;
constexpr int kProducerWarp = kEpilogueWarps, kMmaWarp = kProducerWarp + 1;
constexpr int kThreads = (kMmaWarp + 1) * kWarpSize;
constexpr int kSharedBudget = 227 * 1024;
constexpr int kAccumulators = 2;
constexpr int kChunkBytes = kChunkK / 2;  // This is for one row. A chunk is one MMA's K.
constexpr int kRowsPerScaleColumn = 32;   // One TMEM column holds the scales of this many rows.
constexpr int kScaleTileColumns = kScaleTileRows / kRowsPerScaleColumn;

// The MMA reads all of these rows, however few of them belong to the tile.
template <int kRows>
struct alignas(1024) Operand {  // The swizzle repeats every 1024 bytes.
  uint8_t codes[kRows][kChunksPerBox * kChunkBytes];
  uint8_t scales[kChunksPerBox][kScaleTileBytes];
};

template <int kCtas_, bool kSwapAB_, int kTokens_, ptx::L2Policy kWeightsPolicy_>
struct Config {
  static constexpr int kCtas = kCtas_, kTokens = kTokens_, kTileN = kCtas * kLanes;
  static constexpr bool kSwapAB = kSwapAB_;
  static constexpr ptx::L2Policy kWeightsPolicy = kWeightsPolicy_;
  static_assert(kSwapAB || (kCtas == 1 && kTokens == kLanes));
  static_assert(kTokens == 64 || kTokens == 128, "N's scales must start at an even TMEM column");

  using Schedule = TileScheduler<Tiling<kTokens, kTokens, kTileN>, kThreads>;
  using Store = std::conditional_t<kSwapAB, TransposedStore, DirectStore>;

  // TMEM holds the accumulators, followed by one stage's scales for each operand.
  static constexpr int kAccumulatorColumns = kSwapAB ? kTokens : kLanes;
  static constexpr int kWeightScales = kAccumulators * kAccumulatorColumns;
  static constexpr int kTokenScales = kWeightScales + kChunksPerBox * kScaleTileColumns;
  static constexpr int kTmemColumns = 2 * kWeightScales;  // This must be a power of two.

  // A pair splits its tokens at half of the MMA's N, so N follows the tile's height.
  __device__ static int mma_n(const Tile& tile) {
    return kCtas == 2 ? max(round_up(tile.rows, 16), 32) : kAccumulatorColumns;
  }

  struct Stage {
    Operand<kLanes> weights;
    Operand<kTokens / kCtas> tokens;
  };
  static constexpr int kStageBytes = (kLanes + kTokens / kCtas) * kChunksPerBox * kChunkBytes +
                                     2 * kChunksPerBox * kScaleTileBytes;
  static_assert(kStageBytes == sizeof(Stage));

  struct FixedStorage {
    typename Store::Staging staging[kEpilogueWarps];
    ptx::Mbarrier tmem_full[kAccumulators], tmem_empty[kAccumulators];
    uint32_t tmem;
    Schedule schedule;
  };
  static constexpr int kStages =
      (kSharedBudget - sizeof(FixedStorage)) / (sizeof(Stage) + 2 * sizeof(ptx::Mbarrier));

  struct StageStorage {
    Stage stages[kStages];
  };
  struct Shared : StageStorage, FixedStorage {
    ptx::Mbarrier full[kStages], empty[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedBudget);

  __device__ static int rank() { return blockIdx.x % kCtas; }
};

// Waits for the last release of every buffer, because a CTA must not exit while a signal to it is
// in flight.
template <int kDepth>
__device__ __forceinline__ void wait_for_releases(ptx::Mbarrier (&released)[kDepth],
                                                  PipelineState<kDepth> state) {
  for (int i = 0; i < kDepth; ++i, state.advance()) released[state.index].wait(state.phase ^ 1);
}

template <class C>
__device__ __forceinline__ void producer_loop(const LaunchParams& launch,
                                              typename C::Shared& shared) {
  PipelineState<C::kStages> stage;
  const Problem* acquired = nullptr;
  ptx::griddepcontrol_wait();
  shared.schedule.template for_each_tile<C::kCtas>(launch, [&](const Tile& tile) {
    const Problem& problem = *tile.problem;
    const WeightDescriptor& weights = problem.weight_descriptor();
    if (acquired != &problem) {
      ptx::fence_tensormap_acquire(weights.map);
      ptx::fence_tensormap_acquire(weights.scales_map);
      if (launch.spilled_table) {
        ptx::fence_tensormap_acquire(problem.tokens_map);
        ptx::fence_tensormap_acquire(problem.token_scales_map);
      }
      acquired = &problem;
    }
    // A box may run on into the next group, or off the tensor. Those rows are never stored.
    const int row = tile.row + C::rank() * C::mma_n(tile) / 2;
    const int column = tile.column + C::rank() * kLanes;
    const int weight_tile =
        tile.expert * ceil_div(problem.n, kScaleTileRows) + column / kScaleTileRows;
    const int token_tile = tile.scale_tile(), chunks = ceil_div(problem.k, kChunkK);

    for (int chunk = 0; chunk < chunks; chunk += kChunksPerBox, stage.advance()) {
      auto& to = shared.stages[stage.index];
      const ptx::LeaderMbarrier<C::kCtas> full(shared.full[stage.index]);
      const int byte = chunk * kChunkBytes;
      shared.empty[stage.index].wait(stage.phase ^ 1);
      full.arrive_expect_tx(C::kStageBytes);
      ptx::tma_load(to.weights.codes, weights.map, full, {byte, column, tile.expert},
                    C::kWeightsPolicy);
      ptx::tma_load(to.weights.scales, weights.scales_map, full, {0, chunk, weight_tile},
                    C::kWeightsPolicy);
      ptx::tma_load(to.tokens.codes, problem.tokens_map, full, {byte, row, 0}, ptx::kEvictNormal);
      ptx::tma_load(to.tokens.scales, problem.token_scales_map, full, {0, chunk, token_tile},
                    ptx::kEvictNormal);
    }
  });
  wait_for_releases(shared.empty, stage);
}

// Copies one chunk's scales to TMEM. A thread's copies and MMAs run in order, so it need not wait
// for the copy, or for the earlier MMA that read those columns.
template <class C, class Operand>
__device__ __forceinline__ ptx::MmaOperand prepare_operand(const Operand& operand, int step,
                                                           uint32_t scales) {
  scales += step * kScaleTileColumns;
  ptx::tcgen05_cp<C::kCtas>(scales, ptx::scales_descriptor(operand.scales[step]));
  return {ptx::codes_descriptor(operand.codes, step * kChunkBytes), scales};
}

template <class C>
__device__ __forceinline__ void mma_loop(const LaunchParams& launch, typename C::Shared& shared,
                                         uint32_t tmem) {
  PipelineState<C::kStages> stage;
  PipelineState<kAccumulators> accumulator;
  shared.schedule.template for_each_tile<C::kCtas>(launch, [&](const Tile& tile) {
    const uint32_t acc = tmem + accumulator.index * C::kAccumulatorColumns;
    const uint32_t instruction = ptx::instruction_descriptor(C::kCtas * kLanes, C::mma_n(tile));
    const int skipped_scales = tile.row_in_scale_tile() / kRowsPerScaleColumn;
    const int chunks = ceil_div(tile.problem->k, kChunkK);
    shared.tmem_empty[accumulator.index].wait(accumulator.phase ^ 1);

    for (int chunk = 0; chunk < chunks; chunk += kChunksPerBox, stage.advance()) {
      const auto& from = shared.stages[stage.index];
      shared.full[stage.index].wait(stage.phase);
      ptx::tcgen05_fence_after_sync();
#pragma unroll
      for (int step = 0; step < kChunksPerBox; ++step) {
        if (chunk + step >= chunks) break;
        const ptx::MmaOperand weights =
            prepare_operand<C>(from.weights, step, tmem + C::kWeightScales);
        ptx::MmaOperand tokens = prepare_operand<C>(from.tokens, step, tmem + C::kTokenScales);
        tokens.scales += skipped_scales;
        ptx::tcgen05_mma<C::kCtas>(acc, C::kSwapAB ? weights : tokens,
                                   C::kSwapAB ? tokens : weights, instruction, chunk + step > 0);
      }
      ptx::tcgen05_commit<C::kCtas>(shared.empty[stage.index]);
    }
    ptx::tcgen05_commit<C::kCtas>(shared.tmem_full[accumulator.index]);
    accumulator.advance();
  });
  wait_for_releases(shared.tmem_empty, accumulator);
}

template <class C>
__device__ __forceinline__ void epilogue_loop(const LaunchParams& launch,
                                              typename C::Shared& shared, uint32_t tmem, int warp) {
  PipelineState<kAccumulators> accumulator;
  const uint32_t lanes = tmem + warp * kWarpSize * ptx::kTmemLaneStride;
  shared.schedule.template for_each_tile<C::kCtas>(launch, [&](const Tile& tile) {
    typename C::Store store(tile, C::rank() * kLanes + warp * kWarpSize, shared.staging[warp]);
    const ptx::LeaderMbarrier<C::kCtas> tmem_empty(shared.tmem_empty[accumulator.index]);
    const uint32_t acc = lanes + accumulator.index * C::kAccumulatorColumns;
    const int columns = store.tmem_columns();
    shared.tmem_full[accumulator.index].wait(accumulator.phase);
    ptx::tcgen05_fence_after_sync();

    for (int column = 0; column < columns; column += kSlice) {
      float slice[kSlice];
      __syncwarp();
      ptx::tcgen05_ld(slice, acc + column);
      if (column + kSlice >= columns) {
        ptx::tcgen05_fence_before_sync();
        tmem_empty.arrive();
      }
      with_output(*tile.problem, [&](auto* out) { store.write(out, column, slice); });
    }
    accumulator.advance();
  });
}

template <class C>
__device__ __forceinline__ void init_barriers(typename C::Shared& shared) {
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].init(C::kCtas);  // Each producer arrives with its own byte count.
    shared.empty[threadIdx.x].init(1);        // The MMA thread's commit arrives.
  }
  if (threadIdx.x < kAccumulators) {
    shared.tmem_full[threadIdx.x].init(1);                   // The MMA thread's commit arrives.
    shared.tmem_empty[threadIdx.x].init(C::kCtas * kLanes);  // Every epilogue thread arrives.
  }
  ptx::fence_mbarrier_init();
}

// Synchronises all threads of the tile's CTAs, and orders their TMEM accesses.
template <class C>
__device__ __forceinline__ void sync_cluster_and_tmem() {
  __syncwarp();
  ptx::tcgen05_fence_before_sync();
  ptx::cluster_sync<C::kCtas>();
  ptx::tcgen05_fence_after_sync();
  __syncwarp();
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) gemm(const __grid_constant__ LaunchParams launch) {
  extern __shared__ Operand<kLanes> memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  init_barriers<C>(shared);
  ptx::cluster_sync_relaxed<C::kCtas>();  // The two CTAs of a pair allocate together.
  __syncwarp();
  if (warp == kMmaWarp) ptx::tcgen05_alloc<C::kCtas>(shared.tmem, C::kTmemColumns);
  shared.schedule.plan(launch);
  sync_cluster_and_tmem<C>();
  const uint32_t tmem = shared.tmem;
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  if (warp < kEpilogueWarps) {
    epilogue_loop<C>(launch, shared, tmem, warp);
  } else if (ptx::elect_one()) {
    if (warp == kProducerWarp) {
      producer_loop<C>(launch, shared);
    } else if (C::rank() == 0) {
      mma_loop<C>(launch, shared, tmem);
    }
  }

  sync_cluster_and_tmem<C>();
  if (warp == kMmaWarp) ptx::tcgen05_dealloc<C::kCtas>(tmem, C::kTmemColumns);
}

template <class C>
KernelEntry kernel_entry() {
  return PersistentKernel<gemm<C>, kThreads, typename C::Shared, C::kCtas>::kernel_entry(
      {"sm100", kBlocked, kFloat4, C::kTokens, C::kTileN}, /*only_capability=*/100,
      C::kTokens / C::kCtas);
}

// Pair suits many ragged groups, whose tiles share weights through L2. Square suits about one wave
// of tiles, and Narrow suits few tokens.
using Pair = Config<2, /*kSwapAB=*/true, 128, ptx::kEvictNormal>;
using Square = Config<1, /*kSwapAB=*/false, 128, ptx::kEvictFirst>;
using Narrow = Config<1, /*kSwapAB=*/true, 64, ptx::kEvictFirst>;

}  // namespace
}  // namespace fp4::sm100

std::vector<fp4::KernelEntry> fp4::sm100_kernels() {
  using namespace sm100;
  return {kernel_entry<Pair>(), kernel_entry<Square>(), kernel_entry<Narrow>()};
}
