// A Config gives the tile shape and the shared memory of one instance of the kernel.
#pragma once

#include "common/pipeline.cuh"
#include "ptx/mbarrier.cuh"
#include "sm90/weight_source.cuh"
#include "sm90/work_iterator.cuh"

namespace fp4::sm90 {

constexpr int kWarpgroupWarps = 4;
constexpr int kProducerWarps = kWarpgroupWarps - 1;
constexpr int kRowStep = kFewTokens;
constexpr int kManyTokens = 32;  // This is the box height of Problem::tokens_map.
constexpr int kSharedBudget = 227 * 1024;

// A split-K group of warpgroups spans the tile's columns. With kSplitK > 1 the groups take
// alternate chunks of K, which lets a narrow tile keep an SM busy. Nothing else changes the order
// of summation.
template <int kMaxTokens_, int kTileN_, int kWarpFragments_, int kSplitK_, int kStages_>
struct Config {
  static constexpr int kMaxTokens = kMaxTokens_, kTileN = kTileN_;
  static constexpr int kWarpFragments = kWarpFragments_, kSplitK = kSplitK_, kStages = kStages_;
  static constexpr int kStrips = kTileN / kStripRows;
  static constexpr int kWarpsPerSplit = kTileN / (kWarpFragments * kFragmentRows);
  static constexpr int kConsumerWarps = kSplitK * kWarpsPerSplit;
  static constexpr int kThreads = (kConsumerWarps + kWarpgroupWarps) * kWarpSize;
  static_assert(kWarpsPerSplit % kWarpgroupWarps == 0 &&
                StripLocation::kPanelStrips % kStrips == 0);

  static constexpr bool kFusesSwiglu = kWarpFragments == kStripFragments;
  static constexpr bool kReallocatesRegisters = kWarpFragments * kMaxTokens > 128;

  // A stage gives each warpgroup eight wgmmas, which share the cost of its barriers.
  static constexpr int kChunksPerSplit = 2 / kWarpFragments;
  static constexpr int kStageChunks = kSplitK * kChunksPerSplit;

  using Acc = Accumulators<kWarpFragments, kMaxTokens>;
  using Tiles = Tiling<kMaxTokens, kRowStep, kTileN>;
  using Plan = Schedule<Tiles, kThreads, kStageChunks * kChunkK>;

  struct alignas(1024) Stage {  // The swizzle repeats every 1024 bytes.
    uint16_t tokens[kStageChunks][kMaxTokens][kChunkK];
    FragmentChunk weights[kStageChunks][kStrips];
  };

  using SplitKBuffer =
      std::conditional_t<(kSplitK > 1),
                         float[kConsumerWarps * kWarpFragments * kMaxTokens / 2][kWarpSize], char>;

  // The scheduler warp passes each WorkTile to the other warps through a slot.
  struct WorkSlot {
    WorkTile work;  // These two are valid after work_full.
    WeightSource source;
    EpilogueParams epilogue;  // These two are valid after epilogue_full.
    typename Acc::Scales scales;
    ptx::Mbarrier work_full, epilogue_full, work_empty;
  };
  static constexpr int kWorkSlots = 3;

  struct Shared {
    Stage stages[kStages];
    ptx::Mbarrier full[kStages], empty[kStages], loads_issued;
    WorkSlot work_slots[kWorkSlots];
    Plan schedule;
    bool is_stale;
    SplitKBuffer split_k_buffer;
  };
  static_assert(sizeof(Shared) <= kSharedBudget && kStages >= kProducerWarps);

  using StageState = PipelineState<kStages>;
  using SlotState = PipelineState<kWorkSlots>;
};

}  // namespace fp4::sm90
