// A job holds the host's state for one GEMM call.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "common/params.cuh"

namespace fp4 {

// Iterating over a job gives the call's problems.
struct GemmJob {
  const Fp4Call& call;
  LaunchParams launch;
  char* workspace;       // This is the kernel's own part of the scratch memory.
  bool converts_tokens;  // A kernel must convert some activations before the GEMM.

  const Fp4Problem* begin() const { return call.problems; }
  const Fp4Problem* end() const { return call.problems + call.num_problems; }
  cudaStream_t stream() const { return static_cast<cudaStream_t>(call.stream); }

  // Returns how many CTAs, or pairs of them, to launch. The GPU spreads a whole grid evenly over
  // its SMs, but not the first CTAs of a grid. Idle CTAs would crowd the busy ones together, so the
  // grid is no larger than the most tiles that there can be.
  int grid_size(int tile_rows, int tile_columns, int limit,
                int32_t Fp4Problem::* width = &Fp4Problem::n) const {
    int64_t tiles = 0;
    const int32_t* size = call.host_sizes;
    for (const Fp4Problem& problem : *this) {
      int64_t count_m = size ? 0 : max_tiles_m(problem.rows, problem.groups, tile_rows);
      for (int group = 0; size && group < problem.groups; ++group)
        count_m += ceil_div(*size++, tile_rows);
      tiles += count_m * ceil_div(problem.*width, tile_columns);
    }
    return std::min<int64_t>(tiles, limit);
  }
};

}  // namespace fp4
