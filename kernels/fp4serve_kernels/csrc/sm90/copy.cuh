// The warps that copy each leg's operands into the ring.
#pragma once

#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "sm90/config.cuh"

namespace fp4::sm90 {

// Copiers take turns, a stage each. Consumers are short of issue slots, and a wgmma waits for the
// slowest of an SM's four schedulers, so one warp doing all the copies would hold up all four.
template <class C>
class Copier {
 public:
  __device__ __forceinline__ Copier(typename C::Shared& shared, int turn)
      : shared_(shared), until_turn_(turn), cursor_{turn} {}

  __device__ __forceinline__ void run(const Launch& launch) {
    for (typename C::OrderCursor orders;; orders.advance()) {
      shared_.orders[orders.slot].posted.wait(orders.parity);
      const Leg& leg = shared_.orders[orders.slot].leg;
      if (ptx::uniform(leg.stages) == 0) return;
      if (launch.spilled_table) {
        ptx::fence_tensormap_acquire(leg.tile.problem->tokens_map);
        ptx::fence_tensormap_acquire(leg.tile.problem->few_tokens_map);
      }
      copy(leg, shared_.orders[orders.slot].source);
      shared_.copied.arrive();
    }
  }

 private:
  __device__ __forceinline__ void copy(const Leg& leg, const Source& given) {
    const Source source = ptx::uniform(given);
    const Problem& problem = *ptx::uniform(leg.tile.problem);
    const int first_row = ptx::uniform(leg.tile.row);
    const int rows = ptx::uniform(round_up<unsigned>(leg.tile.rows, kRowStep));
    const int chunk_bytes = source.weight_bytes + rows * kChunkDepth * sizeof(uint16_t);
    const int stages = ptx::uniform(leg.stages);
    int index = until_turn_;
#pragma unroll 1
    for (; index < stages; index += kCopiers, cursor_.advance(kCopiers)) {
      typename C::Stage& stage = shared_.stages[cursor_.slot];
      ptx::Mbarrier& full = shared_.full[cursor_.slot];
      shared_.empty[cursor_.slot].wait(cursor_.parity ^ 1);
      if (ptx::elect_one()) {
        full.arrive_expect_tx(C::kStageChunks * chunk_bytes);
#pragma unroll 1
        for (int i = 0; i < C::kStageChunks; ++i) {
          // Past the end of K, tokens arrive as zeros, and any finite weights will do.
          const int chunk = source.first_chunk + index * C::kStageChunks + i;
          ptx::bulk_load(stage.weights[i], source.weights_of(min(chunk, source.last_chunk)),
                         source.weight_bytes, full, source.policy);
          // A box may run on into the next group. What it brings from there is never stored.
          int row = 0;
          const auto copy_boxes = [&](const CUtensorMap& map, int box) {
#pragma unroll 1
            for (; row + box <= rows; row += box)
              ptx::tma_load(stage.tokens[i][row], map, full, chunk * kChunkDepth, first_row + row);
          };
          copy_boxes(problem.tokens_map, kManyTokens);
          copy_boxes(problem.few_tokens_map, kFewTokens);
        }
      }
    }
    until_turn_ = index - stages;
  }

  typename C::Shared& shared_;
  int until_turn_;  // in stages
  typename C::StageCursor cursor_;
};

}  // namespace fp4::sm90
