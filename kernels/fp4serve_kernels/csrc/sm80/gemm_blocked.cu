// This is the portable kernel for K-major codes with 128x4 scales.
//
// A dot product may take k in any order that both operands share. So each member of a quad takes
// one whole block of a chunk, as it lies in memory, and the tokens are shuffled to match.
#include "sm80/gemm.cuh"

namespace fp4::sm80 {
namespace {

// This reader stages a chunk's codes by [fragment][row of the quad][quad].
struct alignas(16) StagedChunk {
  uint2 codes[kStripFragments][2][kWarpSize / 4][kChunkSteps];
  uint32_t scales[kStripRows];
};
static_assert(sizeof(StagedChunk) == sizeof(FragmentChunk));

template <int kSplitK>
class BlockedReader {
 public:
  static constexpr const char* kBackend = "portable";
  static constexpr Fp4Layout kLayout = kBlocked;
  static constexpr int kOnlyCapability = 0;

  __device__ BlockedReader(const Tile& tile, int column) {
    const Fp4Weights& weights = tile.problem->weight_descriptor().weights;
    const int n = tile.problem->n;
    const int64_t chunks = ceil_div(tile.problem->k, kChunkK);
#pragma unroll
    for (int f = 0; f < kStripFragments; ++f) {
      // Rows beyond N repeat the last one, and are never stored.
      const int row = min(column + f * kFragmentRows + copied_row(), n - 1);
      codes_[f] = reinterpret_cast<const uint4*>(weights.codes) +
                  (int64_t(tile.expert) * n + row) * chunks * 2 + copied_vector();
    }
    const int64_t first_tile = int64_t(tile.expert) * ceil_div(n, kScaleTileRows);
    scales_ = weights.scales + first_tile * chunks * kScaleTileBytes +
              blocked_scale_offset(column + threadIdx.x % kWarpSize, 0, chunks);
  }

  // The split-K group copies codes together, so that neighbouring lanes read along a row.
  __device__ __forceinline__ void copy(FragmentChunk* stage, int first_chunk, int chunks) const {
    auto* const staged = reinterpret_cast<StagedChunk*>(stage);
    const int row = copied_row(), vec = copied_vector();
    if (first_chunk + vec / 2 < chunks) {
#pragma unroll
      for (int f = 0; f < kStripFragments; ++f) {
        ptx::cp_async_16(&staged[vec / 2].codes[f][row % 2][row / 2][vec % 2 * 2],
                         codes_[f] + first_chunk * 2);
      }
    }
    const int k_slice = threadIdx.x / kWarpSize % kSplitK;
    if (first_chunk + k_slice < chunks) {
      ptx::cp_async_4(&staged[k_slice].scales[threadIdx.x % kWarpSize],
                      scales_ + int64_t(first_chunk + k_slice) * kScaleTileBytes);
    }
  }

  template <Fp4Type kType>
  __device__ __forceinline__ static void load_weights(uint32_t (&a)[kChunkSteps][4],
                                                      const FragmentChunk& chunk, int fragment,
                                                      int lane) {
    const auto& staged = reinterpret_cast<const StagedChunk&>(chunk);
    const int quad = lane / 4, block = lane % 4;
    const auto rows = bit_cast<uint2>(reinterpret_cast<const uint64_t&>(
        staged.scales[fragment * kFragmentRows + fragment_row(quad, 0)]));
    const auto scales =
        Decoder<kType>::scales(__byte_perm(rows.x, rows.y, 0x0400 + 0x0101 * block));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 words = staged.codes[fragment][half][quad][block];
      uint32_t pairs[2][4];
      Decoder<kType>::codes(words.x, pairs[0]);
      Decoder<kType>::codes(words.y, pairs[1]);
#pragma unroll
      for (int i = 0; i < 2 * kChunkSteps; ++i) {
        a[i / 2][i % 2 * 2 + half] = apply_scale(pairs[i / 4][i % 4], scales, half);
      }
    }
  }

  // Pairs k with k + 4, as the decoder does.
  __device__ __forceinline__ static void load_tokens(uint32_t (&b)[2 * kChunkSteps],
                                                     TokenChunk& chunk, int lane) {
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      const uint4 vec = chunk.at(lane / 4, lane % 4 * 2 + word);
      b[4 * word] = low_halves(vec.x, vec.z);
      b[4 * word + 1] = high_halves(vec.x, vec.z);
      b[4 * word + 2] = low_halves(vec.y, vec.w);
      b[4 * word + 3] = high_halves(vec.y, vec.w);
    }
  }

 private:
  // A row has this many vectors in a stage.
  static constexpr unsigned kRowVectors = 2 * kSplitK;

  __device__ static unsigned copied_row() { return threadIdx.x / kRowVectors % kFragmentRows; }
  __device__ static unsigned copied_vector() { return threadIdx.x % kRowVectors; }

  const uint4* codes_[kStripFragments];
  const uint8_t* scales_;
};

}  // namespace
}  // namespace fp4::sm80

std::vector<fp4::KernelEntry> fp4::sm80_blocked_kernels() {
  return sm80::kernels<sm80::BlockedReader>();
}
