// Where a leg's operands come from, worked out once so that copying them takes few instructions.
#pragma once

#include "ptx/tma.cuh"
#include "scheduler.cuh"

namespace fp4::sm90 {

struct Source {
  const char* weights;            // the tile's, in its first chunk
  uint32_t stride, weight_bytes;  // of each chunk
  int first_chunk, last_chunk;    // of the leg, and of K
  ptx::L2Policy policy;

  __device__ __forceinline__ Source(const Tile& tile, int first, int strips) : first_chunk(first) {
    const Problem& problem = *tile.problem;
    const StripPlace place(tile.expert, unsigned(tile.column) / kStripRows, problem.n, problem.k);
    weights = static_cast<const char*>(problem.descriptor) + problem.codes_offset +
              place.first * sizeof(FragmentChunk);
    stride = place.stride * sizeof(FragmentChunk);
    weight_bytes = min(place.rest, strips) * sizeof(FragmentChunk);
    last_chunk = unsigned(problem.k - 1) / kChunkDepth;
    const bool read_once = tile.rows == tile.group_rows;
    policy = read_once ? ptx::kEvictFirst : ptx::kEvictNormal;
  }

  __device__ const char* weights_of(uint32_t chunk) const {
    return weights + uint64_t(chunk) * stride;
  }
};

}  // namespace fp4::sm90
