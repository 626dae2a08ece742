// A weight set on the device has one of two layouts. Both pad K with zeros to whole chunks of 64.
//
// kBlocked is what Blackwell's tensor cores read: codes [expert][n][k / 2], and each expert's
// scales in 512-byte tiles of 128 rows by 4 blocks.
//
// kFragments is for Hopper: [expert][panel of 256 rows][chunk of 64 k][strip of 32 rows], so that
// a tile reads one run of memory. An expert's last panel has only the strips that it needs. Each
// strip's chunk holds codes and scales in the order that the lanes of a 16-bit MMA need them.
#pragma once

#include <cuda.h>

#include "api.h"
#include "common/tiling.h"

namespace fp4 {

constexpr int kWarpSize = 32;
constexpr int kScaleBlockSize = 16;  // This many values share a scale. It is also a 16-bit MMA's K.
constexpr int kChunkK = 64;
constexpr int kChunkSteps = kChunkK / kScaleBlockSize;
constexpr int kFragmentRows = 16;  // One warp's MMA covers this many weight rows.
constexpr int kStripFragments = 2;
constexpr int kStripRows = kStripFragments * kFragmentRows;

// A lane's quad (lane / 4) owns MMA rows `quad` and `quad + 8`. They are given neighbouring weight
// rows, so that a lane ends up with neighbouring output columns.
FP4_HOST_DEVICE constexpr int fragment_row(int quad, int half) { return 2 * quad + half; }

// In kFragments, gate and up alternate by fragment, so that a lane holds both accumulators of an
// output column. Returns the width of each if they are interleaved, and otherwise 0.
FP4_HOST_DEVICE int interleaved_columns(const Fp4Weights& weights) {
  const int half = weights.split;
  const bool even = half == weights.n - half && half % kFragmentRows == 0;
  return weights.layout == kFragments && even ? half : 0;
}

// Gives the output columns of the fragments from a stored row to the end of its strip.
struct FragmentColumns {
  int first, step = kFragmentRows;

  FP4_HOST_DEVICE FragmentColumns(int interleaved, int row) : first(row) {
    if (row / 2 >= interleaved) return;
    first = row / kStripRows * kFragmentRows + (row % kStripRows ? interleaved : 0);
    step = interleaved;
  }

  FP4_HOST_DEVICE int of(int fragment) const { return first + fragment * step; }
};

struct alignas(16) FragmentChunk {  // fragments.cuh describes the bits.
  uint32_t codes[kStripFragments][kWarpSize][kChunkSteps];
  // A word covers two steps: bytes 0 and 1 for the quad's first row, 2 and 3 for its second.
  uint32_t scales[kStripFragments][kWarpSize / 4][kChunkSteps / 2];
};

// Locates a strip's chunks in the kFragments layout, in units of FragmentChunk.
struct StripLocation {
  static constexpr int kPanelStrips = 8;

  int64_t first;
  int stride;       // This is the distance from one chunk to the next.
  int strips_left;  // This counts the strips from this one to the end of its panel.

  FP4_HOST_DEVICE StripLocation(int expert, int strip, int n, int k) {
    const int strips = ceil_div(n, kStripRows), within = strip % kPanelStrips;
    first = (int64_t(expert) * strips + strip - within) * ceil_div(k, kChunkK) + within;
    stride = min_of(kPanelStrips, strips - strip + within);
    strips_left = stride - within;
  }

  FP4_HOST_DEVICE int64_t of_chunk(int chunk) const { return first + int64_t(chunk) * stride; }
};

constexpr int kScaleTileBytes = kScaleTileRows * kChunkSteps;

// Returns the offset of a row's and block's scale in the 128x4 layout, for a K of `chunks` chunks.
FP4_HOST_DEVICE constexpr int64_t blocked_scale_offset(int row, int block, int chunks) {
  const int64_t tile = int64_t(row / kScaleTileRows) * chunks + block / kChunkSteps;
  return tile * kScaleTileBytes + row % 32 * 16 + row % kScaleTileRows / 32 * 4 +
         block % kChunkSteps;
}

// A TMA box of packed codes or their scales spans this many chunks, or 128 bytes of a row's codes.
constexpr int kChunksPerBox = 4;

// The descriptor lives in device memory beside the weights, and is written once.
struct WeightDescriptor {
  CUtensorMap map, scales_map;  // Only kBlocked has these. See host/tensor_maps.h.
  Fp4Weights weights;
};
static_assert(sizeof(WeightDescriptor) == 384);

}  // namespace fp4
