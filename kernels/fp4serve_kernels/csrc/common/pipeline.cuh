// This file tracks a warp's position in a ring of buffers that mbarriers guard.
#pragma once

namespace fp4 {

// A consumer waits on `phase` for a buffer to be full. A producer waits on `phase ^ 1` for it to be
// empty, which passes at once on the first lap.
template <int kDepth>
struct PipelineState {
  int index = 0, phase = 0;

  __device__ __forceinline__ void advance() {
    if (++index == kDepth) {
      index = 0;
      phase ^= 1;
    }
  }

  // `steps` must be at most kDepth.
  __device__ __forceinline__ void advance(int steps) {
    index += steps;
    if (index >= kDepth) {
      index -= kDepth;
      phase ^= 1;
    }
  }
};

}  // namespace fp4
