// The two resident layouts of a weight set. Both pad K with zeros to whole chunks.
//
// kBlocked is what Blackwell's tensor cores read: codes [expert][n][k / 2], and each expert's
// scales in 512-byte tiles of 128 rows by 4 blocks.
//
// kFragments is for Hopper: [expert][strip of 32 rows][chunk of 64 k], each chunk holding its
// codes and scales in the order that the lanes of a 16-bit MMA need them.
#pragma once

#include <cuda.h>

#include "api.h"
#include "tiling.h"

namespace fp4 {

constexpr int kWarpSize = 32;
constexpr int kBlockDepth = 16;  // values under one scale, and the K of one MMA
constexpr int kChunkDepth = 64;
constexpr int kChunkSteps = kChunkDepth / kBlockDepth;
constexpr int kFragmentRows = 16;  // the weight rows of one warp's MMA
constexpr int kStripFragments = 2;
constexpr int kStripRows = kStripFragments * kFragmentRows;

// A lane's quad (lane / 4) owns MMA rows `quad` and `quad + 8`. We feed those with neighbouring
// weight rows, so that a lane ends up with neighbouring output columns.
FP4_HOST_DEVICE constexpr int fragment_row(int quad, int half) { return 2 * quad + half; }

struct alignas(16) FragmentChunk {
  // Nibbles r and r + 4 of a word become the two halves of operand register r.
  uint32_t codes[kStripFragments][kWarpSize][kChunkSteps];
  // A word covers two steps: bytes 0 and 1 for the quad's first row, 2 and 3 for its second.
  uint32_t scales[kStripFragments][kWarpSize / 4][kChunkSteps / 2];
};

constexpr int kScaleTileBytes = kScaleTileRows * kChunkSteps;

// Where the scale of a row and block lies in the 128x4 layout of a matrix `chunks` deep.
FP4_HOST_DEVICE constexpr int64_t blocked_scale_offset(int row, int block, int chunks) {
  const int64_t tile = int64_t(row / kScaleTileRows) * chunks + block / kChunkSteps;
  return tile * kScaleTileBytes + row % 32 * 16 + row % kScaleTileRows / 32 * 4 +
         block % kChunkSteps;
}

// What one copy through a tensor map brings.
constexpr int kStripsPerBox = 4;  // of kFragments
constexpr int kChunksPerBox = 4;  // of packed codes or their scales: 128 bytes of a row

// Lives in device memory beside the weights, and is written once.
struct WeightDescriptor {
  CUtensorMap map, scales_map;  // see host/tensor_maps.h
  Fp4Weights weights;
};
static_assert(sizeof(WeightDescriptor) == 384);

}  // namespace fp4
