// The shape of one instance of the kernel, and its shared memory.
#pragma once

#include "ptx/mbarrier.cuh"
#include "ring.cuh"
#include "sm90/source.cuh"
#include "sm90/walk.cuh"

namespace fp4::sm90 {

constexpr int kGroupWarps = 4;  // in a warpgroup
constexpr int kCopiers = kGroupWarps - 1;
constexpr int kRowStep = kFewTokens;
constexpr int kManyTokens = 32;  // in a box of Problem::tokens_map
constexpr int kSharedBudget = 227 * 1024;

// A team of warpgroups spans the tile's columns. Several teams take turns along K, which lets a
// narrow tile keep an SM busy, and is the only thing that changes the order of a sum.
template <int kMaxTokens_, int kColumns_, int kWarpFragments_, int kTeams_, int kStages_>
struct Config {
  static constexpr int kMaxTokens = kMaxTokens_, kColumns = kColumns_;
  static constexpr int kWarpFragments = kWarpFragments_, kTeams = kTeams_, kStages = kStages_;
  static constexpr int kStrips = kColumns / kStripRows;
  static constexpr int kTeamWarps = kColumns / (kWarpFragments * kFragmentRows);
  static constexpr int kConsumerWarps = kTeams * kTeamWarps;
  static constexpr int kThreads = (kConsumerWarps + kGroupWarps) * kWarpSize;
  static_assert(kTeamWarps % kGroupWarps == 0 && StripPlace::kPanelStrips % kStrips == 0);

  static constexpr bool kGates = kWarpFragments == kStripFragments;
  static constexpr bool kMovesRegisters = kWarpFragments * kMaxTokens > 128;

  // A stage gives each warpgroup eight wgmmas, which share the cost of its barriers.
  static constexpr int kTeamChunks = 2 / kWarpFragments, kStageChunks = kTeams * kTeamChunks;

  using Sums = Accumulators<kWarpFragments, kMaxTokens>;
  using Tiles = Tiling<kMaxTokens, kRowStep, kColumns>;
  using Plan = Schedule<Tiles, kThreads, kStageChunks * kChunkDepth>;

  struct alignas(1024) Stage {  // the swizzle repeats every 1024 bytes
    uint16_t tokens[kStageChunks][kMaxTokens][kChunkDepth];
    FragmentChunk weights[kStageChunks][kStrips];
  };

  using TeamSums =
      float[kTeams > 1 ? kConsumerWarps * kWarpFragments * kMaxTokens / 2 : 1][kWarpSize];

  // What the dispatcher tells the others of a leg.
  struct Order {
    Leg leg;  // these two once posted
    Source source;
    Destination destination;  // these two once described
    alignas(float2) float row_scales[kMaxTokens];
    ptx::Mbarrier posted, described, retired;
  };
  static constexpr int kOrders = 3;

  struct Shared {
    Stage stages[kStages];
    ptx::Mbarrier full[kStages], empty[kStages], copied;
    Order orders[kOrders];
    Plan schedule;
    bool is_stale;
    TeamSums team_sums;
  };
  static_assert(sizeof(Shared) <= kSharedBudget && kStages >= kCopiers);

  using StageCursor = RingCursor<kStages>;
  using OrderCursor = RingCursor<kOrders>;
};

}  // namespace fp4::sm90
