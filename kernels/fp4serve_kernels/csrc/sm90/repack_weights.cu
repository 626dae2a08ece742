// This kernel converts row-major codes and scales to the kFragments layout. Each warp writes one
// chunk.
#include "common/fragments.cuh"
#include "host/check.h"
#include "host/kernels.h"

namespace fp4 {
namespace {

constexpr int kWarps = 8;

// Elements outside the matrix read as zero.
struct Matrix {
  const uint8_t* bytes;
  int rows, columns;

  __device__ uint32_t at(int row, int column) const {
    return row < rows && column < columns ? bytes[int64_t(row) * columns + column] : 0;
  }
};

__global__ void repack_kernel(FragmentChunk* to, int64_t count, const uint8_t* all_codes,
                              const uint8_t* all_scales, Fp4Weights weights) {
  const int n = weights.n, k = weights.k;
  const int64_t index = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (index >= count) return;
  const int chunks = ceil_div(k, kChunkK), strips = ceil_div(n, kStripRows);
  const int64_t expert = index / chunks / strips;
  const int strip = index / chunks % strips, chunk = index % chunks;
  const Matrix codes{all_codes + expert * n * (k / 2), n, k / 2};
  const Matrix scales{all_scales + expert * n * (k / kScaleBlockSize), n, k / kScaleBlockSize};
  FragmentChunk& packed = to[StripLocation(expert, strip, n, k).of_chunk(chunk)];

  const int lane = threadIdx.x % kWarpSize, quad = lane / 4, member = lane % 4;
  for (int fragment = 0; fragment < kStripFragments; ++fragment) {
    const auto row = [&](int half) {
      return FragmentColumns(interleaved_columns(weights), strip * kStripRows).of(fragment) +
             fragment_row(quad, half);
    };
    for (int step = 0; step < kChunkSteps; ++step) {
      const int block = chunk * kChunkSteps + step;
      uint32_t word = 0;
      // Operand register r holds k = 2 * member + 8 * (r / 2) and the next, of row r % 2.
      for (int r = 0; r < 4; ++r) {
        if (scales.at(row(r % 2), block) == 0) continue;
        const uint32_t byte = codes.at(row(r % 2), block * 8 + r / 2 * 4 + member);
        word |= place_code(byte & 0xF, r) | place_code(byte >> 4, r) << 16;
      }
      packed.codes[fragment][lane][step] = word;
    }
    if (member < kChunkSteps / 2) {
      const int first_block = chunk * kChunkSteps + 2 * member;
      uint32_t word = 0;
      for (int i = 0; i < 4; ++i)
        word |= recode_scale(scales.at(row(i / 2), first_block + i % 2)) << 8 * i;
      packed.scales[fragment][quad][member] = rotate_left(word, kScalesRotation);
    }
  }
}

}  // namespace

void repack_weights(const Fp4Weights& weights, const uint8_t* codes, const uint8_t* scales,
                    int first_expert, int count, cudaStream_t stream) {
  const int64_t per_expert =
      int64_t(ceil_div(weights.n, kStripRows)) * ceil_div(weights.k, kChunkK);
  const int64_t chunks = count * per_expert;
  repack_kernel<<<ceil_div<int64_t>(chunks, kWarps), kWarps * kWarpSize, 0, stream>>>(
      reinterpret_cast<FragmentChunk*>(weights.codes) + first_expert * per_expert, chunks, codes,
      scales, weights);
  check(cudaGetLastError(), "repacking weights");
}

}  // namespace fp4
