// The Blackwell kernel: FP4 by FP4 on the block-scaled tensor cores, persistent and TMA-fed.
//
// The MMA's M side is always 128 rows a CTA, and its N side can be short. So the designs that give
// few tokens to a tile swap the operands: weights are M, and tokens are N.
//
//   producer thread          issuer thread (the leader's only)        four epilogue warps
//   wait empty[s] <--------- commit, after the stage's MMAs
//   copy 256 k to stage s
//   bytes fill full[s] ----> wait; scales to TMEM; four MMAs
//                            commit ready[a], after the tile's -----> wait; read accumulator a
//                            wait free[a], before a tile's first <--- arrive; write the output
//
// There are two accumulators, so one tile's epilogue runs beside the next tile's MMAs.
//
// In a pair, each CTA loads 128 of the weight rows, half of the tokens and all of the tokens'
// scales, and receives the sums of its own weight rows. The leader multiplies the peer's tokens
// too, so a peer whose weight rows are all beyond N still does everything but write.
#include <type_traits>

#include "host/persistent.h"
#include "kernels/sm100_store.cuh"
#include "ptx/grid.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "ring.cuh"

namespace fp4::sm100 {
namespace {

constexpr int kLanes = 128;  // of TMEM, and so the M of one CTA's MMA
constexpr int kEpilogueWarps = kLanes / kWarpSize;
constexpr int kProducerWarp = kEpilogueWarps, kIssuerWarp = kProducerWarp + 1;
constexpr int kThreads = (kIssuerWarp + 1) * kWarpSize;
constexpr int kSharedBudget = 227 * 1024;
constexpr int kAccumulators = 2;
constexpr int kChunkBytes = kChunkDepth / 2;  // of a row; a chunk is one MMA deep
constexpr int kRowsPerScaleColumn = 32;       // in TMEM
constexpr int kScaleTileColumns = kScaleTileRows / kRowsPerScaleColumn;

// The MMA reads all of these rows, however few of them belong to the tile.
template <int kRows>
struct alignas(1024) Operand {  // the swizzle repeats every 1024 bytes
  uint8_t codes[kRows][kChunksPerBox * kChunkBytes];
  uint8_t scales[kChunksPerBox][kScaleTileBytes];
};

template <int kCtas_, bool kSwapped_, int kTokens_, ptx::L2Policy kWeightsPolicy_>
struct Config {
  static constexpr int kCtas = kCtas_, kTokens = kTokens_, kColumns = kCtas * kLanes;
  static constexpr bool kSwapped = kSwapped_;
  static constexpr ptx::L2Policy kWeightsPolicy = kWeightsPolicy_;
  static_assert(kSwapped || (kCtas == 1 && kTokens == kLanes));
  static_assert(kTokens == 64 || kTokens == 128, "N's scales must start at an even TMEM column");

  using Schedule = Scheduler<Tiling<kTokens, kTokens, kColumns>, kThreads>;
  using Store = std::conditional_t<kSwapped, TransposedStore, StraightStore>;

  // TMEM: the accumulators, then one stage's scales for each operand.
  static constexpr int kAccumulatorColumns = kSwapped ? kTokens : kLanes;
  static constexpr int kWeightScales = kAccumulators * kAccumulatorColumns;
  static constexpr int kTokenScales = kWeightScales + kChunksPerBox * kScaleTileColumns;
  static constexpr int kTmemColumns = 2 * kWeightScales;  // a power of two

  // A pair splits its tokens by each MMA's N, so that follows the tile.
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

  struct Fixed {
    typename Store::Staging staging[kEpilogueWarps];
    ptx::Mbarrier ready[kAccumulators], free[kAccumulators];
    uint32_t tmem;
    Schedule schedule;
  };
  static constexpr int kStages =
      (kSharedBudget - sizeof(Fixed)) / (sizeof(Stage) + 2 * sizeof(ptx::Mbarrier));

  struct Ring {
    Stage stages[kStages];
  };
  struct Shared : Ring, Fixed {
    ptx::Mbarrier full[kStages], empty[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedBudget);

  __device__ static int rank() { return blockIdx.x % kCtas; }
};

// Waits for the last release of every slot. Nothing may still be on its way to a CTA that exits.
template <int kSlots>
__device__ __forceinline__ void drain(ptx::Mbarrier (&released)[kSlots], RingCursor<kSlots> at) {
  for (int i = 0; i < kSlots; ++i, at.advance()) released[at.slot].wait(at.parity ^ 1);
}

template <class C>
__device__ __forceinline__ void produce(const Launch& launch, typename C::Shared& shared) {
  RingCursor<C::kStages> stage;
  const Problem* acquired = nullptr;
  ptx::griddepcontrol_wait();
  shared.schedule.template for_each_tile<C::kCtas>(launch, [&](const Tile& tile) {
    const Problem& problem = *tile.problem;
    const WeightDescriptor& weights = problem.resident();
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
    const int token_tile = tile.scale_tile(), chunks = ceil_div(problem.k, kChunkDepth);

    for (int chunk = 0; chunk < chunks; chunk += kChunksPerBox, stage.advance()) {
      auto& to = shared.stages[stage.slot];
      const ptx::LeaderMbarrier<C::kCtas> full(shared.full[stage.slot]);
      const int byte = chunk * kChunkBytes;
      shared.empty[stage.slot].wait(stage.parity ^ 1);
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
  drain(shared.empty, stage);
}

// Sends one chunk's scales to TMEM. One thread's copies and MMAs run in order, so it need wait
// neither for the copy nor for the earlier MMA that read those columns.
template <class C, class Operand>
__device__ __forceinline__ ptx::MmaOperand feed(const Operand& operand, int step, uint32_t scales) {
  scales += step * kScaleTileColumns;
  ptx::tcgen05_cp<C::kCtas>(scales, ptx::scales_descriptor(operand.scales[step]));
  return {ptx::codes_descriptor(operand.codes, step * kChunkBytes), scales};
}

template <class C>
__device__ __forceinline__ void multiply(const Launch& launch, typename C::Shared& shared,
                                         uint32_t tmem) {
  RingCursor<C::kStages> stage;
  RingCursor<kAccumulators> accumulator;
  shared.schedule.template for_each_tile<C::kCtas>(launch, [&](const Tile& tile) {
    const uint32_t sums = tmem + accumulator.slot * C::kAccumulatorColumns;
    const uint32_t instruction = ptx::instruction_descriptor(C::kCtas * kLanes, C::mma_n(tile));
    const int skipped_scales = tile.row_in_scale_tile() / kRowsPerScaleColumn;
    const int chunks = ceil_div(tile.problem->k, kChunkDepth);
    shared.free[accumulator.slot].wait(accumulator.parity ^ 1);

    for (int chunk = 0; chunk < chunks; chunk += kChunksPerBox, stage.advance()) {
      const auto& from = shared.stages[stage.slot];
      shared.full[stage.slot].wait(stage.parity);
      ptx::tcgen05_fence_after_sync();
#pragma unroll
      for (int step = 0; step < kChunksPerBox; ++step) {
        if (chunk + step >= chunks) break;
        const ptx::MmaOperand weights = feed<C>(from.weights, step, tmem + C::kWeightScales);
        ptx::MmaOperand tokens = feed<C>(from.tokens, step, tmem + C::kTokenScales);
        tokens.scales += skipped_scales;
        ptx::tcgen05_mma<C::kCtas>(sums, C::kSwapped ? weights : tokens,
                                   C::kSwapped ? tokens : weights, instruction, chunk + step > 0);
      }
      ptx::tcgen05_commit<C::kCtas>(shared.empty[stage.slot]);
    }
    ptx::tcgen05_commit<C::kCtas>(shared.ready[accumulator.slot]);
    accumulator.advance();
  });
  drain(shared.free, accumulator);
}

template <class C>
__device__ __forceinline__ void finish(const Launch& launch, typename C::Shared& shared,
                                       uint32_t tmem, int warp) {
  RingCursor<kAccumulators> accumulator;
  const uint32_t lanes = tmem + warp * kWarpSize * ptx::kTmemLaneStride;
  shared.schedule.template for_each_tile<C::kCtas>(launch, [&](const Tile& tile) {
    typename C::Store store(tile, C::rank() * kLanes + warp * kWarpSize, shared.staging[warp]);
    const ptx::LeaderMbarrier<C::kCtas> free(shared.free[accumulator.slot]);
    const uint32_t sums = lanes + accumulator.slot * C::kAccumulatorColumns;
    const int columns = store.tmem_columns();
    shared.ready[accumulator.slot].wait(accumulator.parity);
    ptx::tcgen05_fence_after_sync();

    for (int column = 0; column < columns; column += kSlice) {
      float slice[kSlice];
      __syncwarp();
      ptx::tcgen05_ld(slice, sums + column);
      if (column + kSlice >= columns) {
        ptx::tcgen05_fence_before_sync();
        free.arrive();
      }
      with_output(*tile.problem, [&](auto* out) { store.write(out, column, slice); });
    }
    accumulator.advance();
  });
}

template <class C>
__device__ __forceinline__ void init_barriers(typename C::Shared& shared) {
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].init(C::kCtas);  // each producer, announcing its own bytes
    shared.empty[threadIdx.x].init(1);        // the issuer's commit
  }
  if (threadIdx.x < kAccumulators) {
    shared.ready[threadIdx.x].init(1);                 // the issuer's commit
    shared.free[threadIdx.x].init(C::kCtas * kLanes);  // every epilogue thread
  }
  ptx::fence_mbarrier_init();
}

// Brings every thread of the tile's CTAs together, with their work on TMEM in order.
template <class C>
__device__ __forceinline__ void meet() {
  __syncwarp();
  ptx::tcgen05_fence_before_sync();
  ptx::sync_cluster<C::kCtas>();
  ptx::tcgen05_fence_after_sync();
  __syncwarp();
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1) gemm(const __grid_constant__ Launch launch) {
  extern __shared__ Operand<kLanes> memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  init_barriers<C>(shared);
  ptx::await_cluster<C::kCtas>();  // a pair allocates together
  __syncwarp();
  if (warp == kIssuerWarp) ptx::tcgen05_alloc<C::kCtas>(shared.tmem, C::kTmemColumns);
  shared.schedule.plan(launch);
  meet<C>();
  const uint32_t tmem = shared.tmem;
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  if (warp < kEpilogueWarps) {
    finish<C>(launch, shared, tmem, warp);
  } else if (ptx::elect_one()) {
    if (warp == kProducerWarp) {
      produce<C>(launch, shared);
    } else if (C::rank() == 0) {
      multiply<C>(launch, shared, tmem);
    }
  }

  meet<C>();
  if (warp == kIssuerWarp) ptx::tcgen05_dealloc<C::kCtas>(tmem, C::kTmemColumns);
}

template <class C>
Variant variant() {
  return Persistent<gemm<C>, kThreads, typename C::Shared, C::kCtas>::variant(
      {"sm100", kBlocked, kFloat4, C::kTokens, C::kColumns}, /*only_capability=*/100,
      C::kTokens / C::kCtas);
}

// Many ragged groups, whose tiles share weights through L2; about one wave of tiles; few tokens.
using Pair = Config<2, /*kSwapped=*/true, 128, ptx::kEvictNormal>;
using Square = Config<1, /*kSwapped=*/false, 128, ptx::kEvictFirst>;
using Narrow = Config<1, /*kSwapped=*/true, 64, ptx::kEvictFirst>;

}  // namespace
}  // namespace fp4::sm100

std::vector<fp4::Variant> fp4::sm100_variants() {
  using namespace sm100;
  return {variant<Pair>(), variant<Square>(), variant<Narrow>()};
}
