// The producer warps copy each WorkTile's operands into the pipeline's stages.
#pragma once

#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "sm90/config.cuh"

namespace fp4::sm90 {

// The producers take stages round-robin. Consumers are short of issue slots, and a wgmma waits for
// the slowest of an SM's four warp schedulers, so one warp doing all the copies would stall all
// four.
template <class C>
class ProducerWarp {
 public:
  __device__ __forceinline__ ProducerWarp(typename C::Shared& shared, int producer)
      : shared_(shared), stages_to_skip_(producer), stage_state_{producer} {}

  __device__ __forceinline__ void run(const LaunchParams& launch) {
    for (typename C::SlotState slot_state;; slot_state.advance()) {
      shared_.work_slots[slot_state.index].work_full.wait(slot_state.phase);
      const WorkTile& work = shared_.work_slots[slot_state.index].work;
      if (ptx::uniform(work.stages) == 0) return;
      if (launch.spilled_table) {
        ptx::fence_tensormap_acquire(work.tile.problem->tokens_map);
        ptx::fence_tensormap_acquire(work.tile.problem->few_tokens_map);
      }
      copy(work, shared_.work_slots[slot_state.index].source);
      shared_.loads_issued.arrive();
    }
  }

 private:
  __device__ __forceinline__ void copy(const WorkTile& work, const WeightSource& given) {
    const WeightSource source = ptx::uniform(given);
    const Problem& problem = *ptx::uniform(work.tile.problem);
    const int first_row = ptx::uniform(work.tile.row);
    const int rows = ptx::uniform(round_up<unsigned>(work.tile.rows, kRowStep));
    const int chunk_bytes = source.weight_bytes + rows * kChunkK * sizeof(uint16_t);
    const int stages = ptx::uniform(work.stages);
    int index = stages_to_skip_;
#pragma unroll 1
    for (; index < stages; index += kProducerWarps, stage_state_.advance(kProducerWarps)) {
      typename C::Stage& stage = shared_.stages[stage_state_.index];
      ptx::Mbarrier& full = shared_.full[stage_state_.index];
      shared_.empty[stage_state_.index].wait(stage_state_.phase ^ 1);
      if (ptx::elect_one()) {
        full.arrive_expect_tx(C::kStageChunks * chunk_bytes);
#pragma unroll 1
        for (int i = 0; i < C::kStageChunks; ++i) {
          // Past the end of K, tokens arrive as zeros, and any finite weights will do.
          const int chunk = source.first_chunk + index * C::kStageChunks + i;
          ptx::bulk_load(stage.weights[i], source.weights_of(min(chunk, source.last_chunk)),
                         source.weight_bytes, full, source.policy);
          // A box may extend into the next group. The results of those rows are never stored.
          int row = 0;
          const auto copy_boxes = [&](const CUtensorMap& map, int box) {
#pragma unroll 1
            for (; row + box <= rows; row += box)
              ptx::tma_load(stage.tokens[i][row], map, full, chunk * kChunkK, first_row + row);
          };
          copy_boxes(problem.tokens_map, kManyTokens);
          copy_boxes(problem.few_tokens_map, kFewTokens);
        }
      }
    }
    stages_to_skip_ = index - stages;
  }

  typename C::Shared& shared_;
  int stages_to_skip_;  // This many stages come before the warp's next one.
  typename C::StageState stage_state_;
};

}  // namespace fp4::sm90
