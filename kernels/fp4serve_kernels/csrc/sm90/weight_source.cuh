// A WorkTile's weight addresses are computed once, so that copying takes few instructions.
#pragma once

#include "common/tile_scheduler.cuh"
#include "ptx/tma.cuh"

namespace fp4::sm90 {

struct WeightSource {
  const char* weights;            // This points to the tile's weights in the first chunk of K.
  uint32_t stride, weight_bytes;  // Both are for one chunk.
  int first_chunk, last_chunk;    // These are the WorkTile's first chunk, and the last of K.
  ptx::L2Policy policy;

  __device__ __forceinline__ WeightSource(const Tile& tile, int first, int strips)
      : first_chunk(first) {
    const Problem& problem = *tile.problem;
    const StripLocation strip(tile.expert, unsigned(tile.column) / kStripRows, problem.n,
                              problem.k);
    weights = static_cast<const char*>(problem.descriptor) + problem.codes_offset +
              strip.first * sizeof(FragmentChunk);
    stride = strip.stride * sizeof(FragmentChunk);
    weight_bytes = min(strip.strips_left, strips) * sizeof(FragmentChunk);
    last_chunk = unsigned(problem.k - 1) / kChunkK;
    const bool read_once = tile.rows == tile.group_rows;
    policy = read_once ? ptx::kEvictFirst : ptx::kEvictNormal;
  }

  __device__ const char* weights_of(uint32_t chunk) const {
    return weights + uint64_t(chunk) * stride;
  }
};

}  // namespace fp4::sm90
