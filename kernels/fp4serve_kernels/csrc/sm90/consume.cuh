// The warpgroups that decode weights, multiply, and write results.
//
// Weights are wgmma's register operand, and tokens are its N side. Each tile uses the narrowest
// instruction that holds its rows.
#pragma once

#include "fragments.cuh"
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/config.cuh"

namespace fp4::sm90 {

template <class C, Fp4Type kType>
class Consumer {
 public:
  __device__ __forceinline__ explicit Consumer(typename C::Shared& shared)
      : shared_(shared),
        place_(shared.stages[0].weights[team() * C::kTeamChunks], first_fragment(), lane()),
        tokens_(ptx::swizzled_descriptor(shared.stages[0].tokens[team() * C::kTeamChunks])) {
    // Or the compiler works them out afresh for every stage.
    place_.codes = __shfl_sync(~0u, place_.codes, lane());
    place_.scales = __shfl_sync(~0u, place_.scales, lane());
  }

  __device__ __forceinline__ void run(const Exchange& exchange) {
    if (C::kMaxTokens >= kLeastTurnTokens && group_ == 1) pass_turn();
    for (typename C::OrderCursor orders;; orders.advance()) {
      Order& order = shared_.orders[orders.slot];
      order.posted.wait(orders.parity);
      const Leg& leg = order.leg;
      const int stages = ptx::uniform(leg.stages), rows = ptx::uniform(leg.tile.rows);
      if (stages == 0) return;

      typename C::Sums sums;
      if (ptx::uniform(leg.first_stage) > 0) exchange.take(baton(leg.share - 1), sums, rows);
      multiply_rows<1, C::kMaxTokens / kRowStep>(sums, rows, stages);
      order.described.wait(orders.parity);
      if (ptx::uniform<int>(leg.gives)) {
        exchange.give(baton(leg.share), sums, rows);
      } else {
        finish(sums, order);
      }
      order.retired.arrive();
    }
  }

 private:
  using Order = typename C::Order;
  using Sums = typename C::Sums;
  static constexpr int kThreads = C::kConsumerWarps * kWarpSize;
  static constexpr int kTeamsBarrier = 1, kFirstTurnBarrier = 2;
  static constexpr int kFragments = C::kWarpFragments;
  static constexpr int kStageSteps = C::kTeamChunks * kChunkSteps;

  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int team() { return C::kTeams > 1 ? ptx::uniform(warp() / C::kTeamWarps) : 0; }
  __device__ static unsigned first_fragment() { return warp() % C::kTeamWarps * kFragments; }
  __device__ static int baton(int share) { return share * C::kConsumerWarps + warp(); }

  // Left alone, the two warpgroups may fall into step, and then both decode while the tensor cores
  // idle. Taking turns prevents that. It only slows short tiles, and tall ones never fall into
  // step.
  static_assert(C::kConsumerWarps == 2 * kGroupWarps);
  static constexpr int kLeastTurnTokens = 48;
  template <int kTokens>
  static constexpr bool kTakesTurns = kTokens >= kLeastTurnTokens && kTokens <= 128;

  __device__ void await_turn() const { ptx::bar_sync(kFirstTurnBarrier + group_, kThreads); }
  __device__ void pass_turn() const { ptx::bar_arrive(kFirstTurnBarrier + 1 - group_, kThreads); }

  // A binary search for the height, since each jump may miss the instruction cache.
  template <int kLeast, int kMost>
  __device__ __forceinline__ void multiply_rows(Sums& sums, int rows, int stages) {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    if constexpr (kLeast == kMost) {
      multiply<kLeast * kRowStep>(sums, stages);
    } else if (rows <= kMiddle * kRowStep) {
      multiply_rows<kLeast, kMiddle>(sums, rows, stages);
    } else {
      multiply_rows<kMiddle + 1, kMost>(sums, rows, stages);
    }
  }

  // A warpgroup decodes a batch of steps, and then waits for their wgmmas while another decodes.
  // Overlapping the two within a warpgroup gains nothing: up to about 128 rows, what runs out is
  // issue slots, half of which a running wgmma takes. The tallest tiles lack the registers to load
  // the next stage meanwhile, or even to decode a whole one.
  template <int kTokens>
  __device__ __forceinline__ void multiply(Sums& sums, int stages) {
    constexpr int kSums = kFragments * kTokens / 2;
    constexpr int kBatch = kSums <= 160 ? kStageSteps : kStageSteps / 2;
    constexpr bool kLoadsAhead = kSums <= 144;
    PackedFragment<kType> packed[C::kTeamChunks][kFragments];
    const auto load = [&] {
      shared_.full[cursor_.slot].wait(cursor_.parity);
      const uint32_t stage = cursor_.slot * sizeof(typename C::Stage);
#pragma unroll
      for (int i = 0; i < C::kTeamChunks * kFragments; ++i) {
        const int chunk = i / kFragments, f = i % kFragments;
        packed[chunk][f].load(place_.moved(stage + chunk * C::kStrips * sizeof(FragmentChunk), f));
      }
    };

    if constexpr (kLoadsAhead) load();
    pin<kTokens>(sums);
#pragma unroll 1
    do {
      if constexpr (!kLoadsAhead) load();
      const int slot = cursor_.slot;
      const uint64_t tokens = ptx::moved_descriptor(tokens_, slot * sizeof(typename C::Stage));
#pragma unroll
      for (int first = 0; first < kStageSteps; first += kBatch) {
        uint32_t a[kBatch][kFragments][4];
        for_each_mma<kBatch>(first, [&](int chunk, int step, int i, int f) {
          packed[chunk][f].decode(step, a[i][f]);
          for (uint32_t& operand : a[i][f]) ptx::pin(operand);
        });
        if constexpr (kTakesTurns<kTokens>) await_turn();
        ptx::wgmma_fence();
        for_each_mma<kBatch>(first, [&](int chunk, int step, int i, int f) {
          if (kTakesTurns<kTokens> && i == kBatch - 1 && f == 0) pass_turn();
          const int values = chunk * C::kMaxTokens * kChunkDepth + step * kBlockDepth;
          ptx::wgmma_m64k16<kType, kTokens>(sums.sums[f], a[i][f],
                                            ptx::moved_descriptor(tokens, 2 * values));
        });
        ptx::wgmma_commit_group();
        if (first + kBatch == kStageSteps) {
          // The last stage loads itself again, because a branch here would serialise the wgmmas.
          if (--stages > 0 || !kLoadsAhead) cursor_.advance();
          if constexpr (kLoadsAhead) load();
        }
        ptx::wgmma_wait_group<0>();
      }
      shared_.empty[slot].arrive();
    } while (stages > 0);
    if constexpr (kLoadsAhead) cursor_.advance();
    pin<kTokens>(sums);
    // Writing the sums that this height does not use frees their registers until now.
#pragma unroll
    for (int i = kSums; i < kFragments * C::kMaxTokens / 2; ++i)
      sums.sums[i % kFragments][i / kFragments] = 0;
  }

  template <int kBatch, class Visit>
  __device__ __forceinline__ static void for_each_mma(int first, Visit visit) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        visit((first + i) / kChunkSteps, (first + i) % kChunkSteps, i, f);
    }
  }

  template <int kTokens>
  __device__ __forceinline__ static void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kFragments * kTokens / 2; ++i)
      ptx::pin(sums.sums[i % kFragments][i / kFragments]);
  }

  __device__ __forceinline__ void finish(Sums& sums, const Order& order) {
    if constexpr (C::kTeams > 1) {
      add_teams(sums);
      if (team() > 0) return;
    }
    const Destination& to = order.destination;
    const int weight_row = order.leg.tile.column + first_fragment() * kFragmentRows;
    const auto scales_of = [&](int token) {
      return reinterpret_cast<const float2&>(order.row_scales[token]);
    };
    if constexpr (C::kGates) {
      using Value = decltype(Decoder<kType>::Pair::x);
      if (to.gated) return sums.template store_gated<Value>(to, weight_row, scales_of);
    }
    sums.store(to, weight_row, scales_of);
  }

  // Leaves the totals with the first team.
  __device__ __forceinline__ void add_teams(Sums& sums) {
    constexpr int kEach = C::kMaxTokens / 2, kSums = kFragments * kEach;
    const auto each = [&](int of_warp, auto visit) {
#pragma unroll
      for (int i = 0; i < kSums; ++i)
        visit(sums.sums[i / kEach][i % kEach], shared_.team_sums[of_warp * kSums + i][lane()]);
    };
    each(warp(), [](float sum, float& stored) { stored = sum; });
    ptx::bar_sync(kTeamsBarrier, kThreads);
    if (team() == 0) {
#pragma unroll
      for (int other = 1; other < C::kTeams; ++other)
        each(warp() + other * C::kTeamWarps, [](float& sum, float stored) { sum += stored; });
    }
    ptx::bar_sync(kTeamsBarrier, kThreads);
  }

  typename C::Shared& shared_;
  FragmentPlace place_;  // these two are in the first stage
  const uint64_t tokens_;
  const int group_ = ptx::uniform(warp() / kGroupWarps);
  typename C::StageCursor cursor_;
};

}  // namespace fp4::sm90
