// One call, on its way through the host code.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "launch.cuh"

namespace fp4 {

// Iterates over the call's problems.
struct Job {
  const Fp4Call& call;
  Launch launch;
  char* workspace;     // the variant's own part of the scratch memory
  bool stages_tokens;  // some activations must be rewritten, by a kernel ahead of the GEMM

  const Fp4Problem* begin() const { return call.problems; }
  const Fp4Problem* end() const { return call.problems + call.num_problems; }
  cudaStream_t stream() const { return static_cast<cudaStream_t>(call.stream); }

  // The GPU spreads a grid evenly over its SMs, but not the first CTAs of one. Idle CTAs would
  // therefore crowd the busy ones together, so there are no more workers than there can be tiles.
  int workers_for(int tile_rows, int tile_columns, int most,
                  int32_t Fp4Problem::* width = &Fp4Problem::n) const {
    int64_t tiles = 0;
    const int32_t* size = call.host_sizes;
    for (const Fp4Problem& problem : *this) {
      int64_t down = size ? 0 : most_tiles_down(problem.rows, problem.groups, tile_rows);
      for (int group = 0; size && group < problem.groups; ++group)
        down += ceil_div(*size++, tile_rows);
      tiles += down * ceil_div(problem.*width, tile_columns);
    }
    return std::min<int64_t>(tiles, most);
  }
};

}  // namespace fp4
