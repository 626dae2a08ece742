// The consumer warpgroups decode the weights, run the wgmmas and store the results.
//
// Weights are wgmma's register operand, and tokens are its N side. Each tile uses the narrowest
// instruction that holds its rows.
#pragma once

#include "common/fragments.cuh"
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
        weights_(shared.stages[0].weights[k_slice() * C::kChunksPerSplit], first_fragment(),
                 lane()),
        tokens_(ptx::swizzled_descriptor(shared.stages[0].tokens[k_slice() * C::kChunksPerSplit])) {
    // Without these shuffles, the compiler recomputes the addresses in every stage.
    weights_.codes = __shfl_sync(~0u, weights_.codes, lane());
    weights_.scales = __shfl_sync(~0u, weights_.scales, lane());
  }

  __device__ __forceinline__ void run(const Workspace& workspace) {
    if (C::kMaxTokens >= kMinPingPongTokens && warpgroup_ == 1) ping_pong_arrive();
    for (typename C::SlotState slot_state;; slot_state.advance()) {
      WorkSlot& slot = shared_.work_slots[slot_state.index];
      slot.work_full.wait(slot_state.phase);
      const WorkTile& work = slot.work;
      const int stages = ptx::uniform(work.stages), rows = ptx::uniform(work.tile.rows);
      if (stages == 0) return;

      typename C::Acc acc;
      if (ptx::uniform(work.first_stage) > 0)
        workspace.load_partial(partial_index(work.range - 1), acc, rows);
      dispatch_mainloop<1, C::kMaxTokens / kRowStep>(acc, rows, stages);
      slot.epilogue_full.wait(slot_state.phase);
      if (ptx::uniform<int>(work.is_partial)) {
        workspace.store_partial(partial_index(work.range), acc, rows);
      } else {
        store_tile(acc, slot);
      }
      slot.work_empty.arrive();
    }
  }

 private:
  using WorkSlot = typename C::WorkSlot;
  using Acc = typename C::Acc;
  static constexpr int kThreads = C::kConsumerWarps * kWarpSize;
  static constexpr int kSplitKBarrier = 1, kFirstPingPongBarrier = 2;
  static constexpr int kFragments = C::kWarpFragments;
  static constexpr int kStageSteps = C::kChunksPerSplit * kChunkSteps;

  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int k_slice() {
    return C::kSplitK > 1 ? ptx::uniform(warp() / C::kWarpsPerSplit) : 0;
  }
  __device__ static unsigned first_fragment() { return warp() % C::kWarpsPerSplit * kFragments; }
  __device__ static int partial_index(int range) { return range * C::kConsumerWarps + warp(); }

  // Left alone, the two warpgroups may fall into step, and then both decode while the tensor cores
  // idle. A ping-pong schedule prevents that. Short tiles go without, since it only slows them, and
  // so do tall tiles, which never fall into step.
  static_assert(C::kConsumerWarps == 2 * kWarpgroupWarps);
  static constexpr int kMinPingPongTokens = 48;
  template <int kTokens>
  static constexpr bool kPingPong = kTokens >= kMinPingPongTokens && kTokens <= 128;

  __device__ void ping_pong_wait() const {
    ptx::bar_sync(kFirstPingPongBarrier + warpgroup_, kThreads);
  }
  __device__ void ping_pong_arrive() const {
    ptx::bar_arrive(kFirstPingPongBarrier + 1 - warpgroup_, kThreads);
  }

  // Finds the tile's height by binary search, because each jump may miss the instruction cache.
  template <int kLow, int kHigh>
  __device__ __forceinline__ void dispatch_mainloop(Acc& acc, int rows, int stages) {
    constexpr int kMiddle = (kLow + kHigh) / 2;
    if constexpr (kLow == kHigh) {
      mainloop<kLow * kRowStep>(acc, stages);
    } else if (rows <= kMiddle * kRowStep) {
      dispatch_mainloop<kLow, kMiddle>(acc, rows, stages);
    } else {
      dispatch_mainloop<kMiddle + 1, kHigh>(acc, rows, stages);
    }
  }

  // A warpgroup decodes a batch of steps, and then waits for their wgmmas while the other decodes.
  // Overlapping the two within a warpgroup gains nothing: up to about 128 rows the limit is issue
  // slots, and a running wgmma takes half of them. The tallest tiles lack the registers to load the
  // next stage meanwhile, or even to decode a whole stage.
  template <int kTokens>
  __device__ __forceinline__ void mainloop(Acc& acc, int stages) {
    constexpr int kAccValues = kFragments * kTokens / 2;
    constexpr int kBatch = kAccValues <= 160 ? kStageSteps : kStageSteps / 2;
    constexpr bool kPrefetches = kAccValues <= 144;
    PackedFragment<kType> packed[C::kChunksPerSplit][kFragments];
    const auto load = [&] {
      shared_.full[stage_state_.index].wait(stage_state_.phase);
      const uint32_t stage = stage_state_.index * sizeof(typename C::Stage);
#pragma unroll
      for (int i = 0; i < C::kChunksPerSplit * kFragments; ++i) {
        const int chunk = i / kFragments, f = i % kFragments;
        packed[chunk][f].load(
            weights_.shifted(stage + chunk * C::kStrips * sizeof(FragmentChunk), f));
      }
    };

    if constexpr (kPrefetches) load();
    pin<kTokens>(acc);
#pragma unroll 1
    do {
      if constexpr (!kPrefetches) load();
      const int stage_index = stage_state_.index;
      const uint64_t tokens =
          ptx::moved_descriptor(tokens_, stage_index * sizeof(typename C::Stage));
#pragma unroll
      for (int first = 0; first < kStageSteps; first += kBatch) {
        uint32_t a[kBatch][kFragments][4];
        for_each_mma<kBatch>(first, [&](int chunk, int step, int i, int f) {
          packed[chunk][f].decode(step, a[i][f]);
          for (uint32_t& operand : a[i][f]) ptx::pin(operand);
        });
        if constexpr (kPingPong<kTokens>) ping_pong_wait();
        ptx::wgmma_fence();
        for_each_mma<kBatch>(first, [&](int chunk, int step, int i, int f) {
          if (kPingPong<kTokens> && i == kBatch - 1 && f == 0) ping_pong_arrive();
          const int values = chunk * C::kMaxTokens * kChunkK + step * kScaleBlockSize;
          ptx::wgmma_m64k16<kType, kTokens>(acc.values[f], a[i][f],
                                            ptx::moved_descriptor(tokens, 2 * values));
        });
        ptx::wgmma_commit_group();
        if (first + kBatch == kStageSteps) {
          // The last stage loads itself again, because a branch here would serialise the wgmmas.
          if (--stages > 0 || !kPrefetches) stage_state_.advance();
          if constexpr (kPrefetches) load();
        }
        ptx::wgmma_wait_group<0>();
      }
      shared_.empty[stage_index].arrive();
    } while (stages > 0);
    if constexpr (kPrefetches) stage_state_.advance();
    pin<kTokens>(acc);
    // Zeroing the accumulators that this height does not use frees their registers up to this
    // point.
#pragma unroll
    for (int i = kAccValues; i < kFragments * C::kMaxTokens / 2; ++i)
      acc.values[i % kFragments][i / kFragments] = 0;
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
  __device__ __forceinline__ static void pin(Acc& acc) {
#pragma unroll
    for (int i = 0; i < kFragments * kTokens / 2; ++i)
      ptx::pin(acc.values[i % kFragments][i / kFragments]);
  }

  __device__ __forceinline__ void store_tile(Acc& acc, const WorkSlot& slot) {
    if constexpr (C::kSplitK > 1) {
      reduce_split_k(acc);
      if (k_slice() > 0) return;
    }
    const EpilogueParams& epilogue = slot.epilogue;
    const int weight_row = slot.work.tile.column + first_fragment() * kFragmentRows;
    acc.apply_powers(epilogue, weight_row, slot.scales);
    if constexpr (C::kFusesSwiglu) {
      using Value = decltype(Decoder<kType>::Pair::x);
      if (epilogue.fuse_swiglu)
        return acc.template store_swiglu<Value>(epilogue, weight_row, slot.scales);
    }
    acc.store(epilogue, weight_row, slot.scales);
  }

  // Leaves the totals in the first split-K group.
  __device__ __forceinline__ void reduce_split_k(Acc& acc) {
    constexpr int kEach = C::kMaxTokens / 2, kAccValues = kFragments * kEach;
    const auto each = [&](int of_warp, auto visit) {
#pragma unroll
      for (int i = 0; i < kAccValues; ++i)
        visit(acc.values[i / kEach][i % kEach],
              shared_.split_k_buffer[of_warp * kAccValues + i][lane()]);
    };
    each(warp(), [](float sum, float& stored) { stored = sum; });
    ptx::bar_sync(kSplitKBarrier, kThreads);
    if (k_slice() == 0) {
#pragma unroll
      for (int other = 1; other < C::kSplitK; ++other)
        each(warp() + other * C::kWarpsPerSplit, [](float& sum, float stored) { sum += stored; });
    }
    ptx::bar_sync(kSplitKBarrier, kThreads);
  }

  typename C::Shared& shared_;
  FragmentAddress weights_;  // These two point into the first stage.
  const uint64_t tokens_;
  const int warpgroup_ = ptx::uniform(warp() / kWarpgroupWarps);
  typename C::StageState stage_state_;
};

}  // namespace fp4::sm90
