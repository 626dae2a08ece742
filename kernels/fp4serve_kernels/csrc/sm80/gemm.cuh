// The portable kernel uses mma.sync. It serves groups with few rows and GEMV, and it is the
// fallback on every GPU from sm_80 on.
//
// Weights are the MMA's 16-row operand, and tokens are its 8-column operand. A CTA's eight warps
// form kStrips split-K groups, one for each strip of weight rows. In every stage, each warp of a
// group takes one chunk of K. At the end, the group adds its accumulators in a fixed order. A
// narrow tile thus keeps as many bytes in flight as a wide one, with no reduction between CTAs.
//
// A Reader handles one weight layout. See gemm_blocked.cu and gemm_fragments.cu.
#pragma once

#include "common/accumulators.cuh"
#include "host/persistent.h"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace fp4::sm80 {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMmaTokens = 8;
constexpr int kVectorSize = 8;  // One 16-byte copy moves this many 16-bit values.
constexpr int kChunkVectors = kChunkK / kVectorSize;

// Holds 8 tokens by 64 k, swizzled so that neither rows nor columns of vectors have bank conflicts.
struct TokenChunk {
  uint4 vectors[kMmaTokens][kChunkVectors];

  __device__ uint4& at(int token, int vec) { return vectors[token][vec ^ token]; }
};

template <int kTokens_, int kStrips_, int kCtasPerSm_>
struct Config {
  static constexpr int kTokens = kTokens_, kStrips = kStrips_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kSplitK = kWarps / kStrips;
  static constexpr int kTileN = kStrips * kStripRows;
  using Acc = Accumulators<kStripFragments, kTokens>;

  struct Stage {
    FragmentChunk weights[kStrips][kSplitK];
    TokenChunk tokens[kSplitK][kTokens / kMmaTokens];
  };

  // Three CTAs share a Hopper or Blackwell SM, and one still fits the 99 KiB of smaller GPUs.
  static constexpr int kSharedBudget = (kCtasPerSm == 3 ? 75 : 99) * 1024;
  using Schedule = TileScheduler<Tiling<kTokens, kMmaTokens, kTileN>, kThreads>;
  static constexpr int kStages = (kSharedBudget - sizeof(Schedule)) / sizeof(Stage);
  static_assert(kWarps % kStrips == 0 && kTokens % kMmaTokens == 0 && kStages >= 3);

  struct Shared {
    union {
      Stage stages[kStages];
      float partial_acc[kSplitK > 1 ? kWarps : 1][kStripFragments][kTokens / 2][kWarpSize];
    };
    typename Acc::Scales scales;
    Schedule schedule;
  };
  static_assert(sizeof(Shared) <= kSharedBudget);
};

// Copies a tile's activations for one stage. Rows beyond the tile keep stale data, which reaches
// only accumulators that are never stored.
template <class C>
__device__ __forceinline__ void copy_tokens(typename C::Stage& stage, const uint16_t* tokens,
                                            int rows, int k, int first_chunk) {
  constexpr unsigned kRowVectors = C::kSplitK * kChunkVectors;
  constexpr int kRowsAtOnce = kThreads / kRowVectors;
  const unsigned vec = threadIdx.x % kRowVectors;
  const int k_offset = first_chunk * kChunkK + vec * kVectorSize;
#pragma unroll
  for (int first = 0; first < C::kTokens; first += kRowsAtOnce) {
    const unsigned token = first + threadIdx.x / kRowVectors;
    if (token >= rows) break;
    TokenChunk& chunk = stage.tokens[vec / kChunkVectors][token / kMmaTokens];
    ptx::cp_async_16(&chunk.at(token % kMmaTokens, vec % kChunkVectors),
                     tokens + int64_t(token) * k + (k_offset < k ? k_offset : 0), k_offset < k);
  }
}

template <class C, class Reader, Fp4Type kType>
__device__ __forceinline__ void multiply_chunk(typename C::Acc& acc, const FragmentChunk& weights,
                                               TokenChunk* tokens, int rows) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t a[kStripFragments][kChunkSteps][4];
#pragma unroll
  for (int f = 0; f < kStripFragments; ++f)
    Reader::template load_weights<kType>(a[f], weights, f, lane);
#pragma unroll
  for (int t = 0; t < C::kTokens / kMmaTokens; ++t) {
    if (t > 0 && t * kMmaTokens >= rows) break;
    uint32_t b[2 * kChunkSteps];
    Reader::load_tokens(b, tokens[t], lane);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
      for (int f = 0; f < kStripFragments; ++f) {
        ptx::mma_m16n8k16<kType>(&acc.values[f][4 * t], a[f][step], &b[2 * step]);
      }
    }
  }
}

// Leaves the split-K group's total in its first warp.
template <class C>
__device__ __forceinline__ void reduce_split_k(typename C::Acc& acc, typename C::Shared& shared) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int f = 0; f < kStripFragments; ++f) {
#pragma unroll
      for (int i = 0; i < C::kTokens / 2; ++i) visit(acc.values[f][i], f, i);
    }
  };
  each([&](float sum, int f, int i) { shared.partial_acc[warp][f][i][lane] = sum; });
  __syncthreads();
  if (warp % C::kSplitK == 0) {
    for (int other = warp + 1; other < warp + C::kSplitK; ++other) {
      each([&](float& sum, int f, int i) { sum += shared.partial_acc[other][f][i][lane]; });
    }
  }
  __syncthreads();  // The next tile's copies overwrite the partial accumulators.
}

template <class C, class Reader, Fp4Type kType>
__global__ void __launch_bounds__(kThreads, C::kCtasPerSm)
    gemm(const __grid_constant__ LaunchParams launch) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  pdl_wait();
  shared.schedule.plan(launch);
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  const int strip = threadIdx.x / kWarpSize / C::kSplitK;
  const int k_slice = threadIdx.x / kWarpSize % C::kSplitK;
  shared.schedule.for_each_tile(launch, [&](const Tile& tile) {
    const int k = tile.problem->k, column = tile.column + strip * kStripRows;
    const int chunks = ceil_div(k, kChunkK);
    const int strip_chunks = column < tile.problem->n ? chunks : 0;
    const auto* tokens = static_cast<const uint16_t*>(tile.problem->tokens) + int64_t(tile.row) * k;
    const Reader reader(tile, column);

    // Commits a group even past the end of K, so that a fixed count of them is always pending.
    const auto fill = [&](int slot, int first_chunk) {
      if (first_chunk < chunks) {
        reader.copy(shared.stages[slot].weights[strip], first_chunk, strip_chunks);
        copy_tokens<C>(shared.stages[slot], tokens, tile.rows, k, first_chunk);
      }
      ptx::cp_async_commit_group();
    };
    constexpr int kAhead = C::kStages - 1;
    for (int slot = 0; slot < kAhead; ++slot) fill(slot, slot * C::kSplitK);

    // This starts the loads of the global scales, which nothing waits for until the loop has ended.
    const EpilogueParams epilogue(tile);

    typename C::Acc acc;
    int slot = 0, free_slot = kAhead;
    for (int first_chunk = 0; first_chunk < chunks; first_chunk += C::kSplitK) {
      ptx::cp_async_wait_group<kAhead - 1>();
      __syncthreads();  // All copies to `slot` have landed, and no warp still reads `free_slot`.
      fill(free_slot, first_chunk + kAhead * C::kSplitK);
      if (first_chunk + k_slice < strip_chunks) {
        auto& stage = shared.stages[slot];
        multiply_chunk<C, Reader, kType>(acc, stage.weights[strip][k_slice], stage.tokens[k_slice],
                                         tile.rows);
      }
      free_slot = slot;
      slot = slot == kAhead ? 0 : slot + 1;
    }

    // The loop's barrier has shown that every warp is done with the previous tile's scales.
    if (threadIdx.x < kWarpSize) shared.scales.fill(epilogue);
    __syncthreads();  // No warp reads the stages after this.
    if constexpr (C::kSplitK > 1) reduce_split_k<C>(acc, shared);
    if (k_slice > 0) return;
    acc.apply_powers(epilogue, column, shared.scales);
    acc.store(epilogue, column, shared.scales);
  });
}

template <template <int> class Reader, Fp4Type kType, class C>
KernelEntry kernel_entry() {
  using StripReader = Reader<C::kSplitK>;
  return PersistentKernel<gemm<C, StripReader, kType>, kThreads, typename C::Shared>::kernel_entry(
      {StripReader::kBackend, StripReader::kLayout, kType, C::kTokens, C::kTileN},
      StripReader::kOnlyCapability, /*box_rows=*/0);
}

template <template <int> class Reader, class... Configs>
std::vector<KernelEntry> kernels_of() {
  return {kernel_entry<Reader, kFloat16, Configs>()...,
          kernel_entry<Reader, kBFloat16, Configs>()...};
}

template <template <int> class Reader>
std::vector<KernelEntry> kernels() {
  return kernels_of<Reader, Config<8, 1, 3>, Config<16, 2, 2>, Config<16, 4, 2>,
                    Config<64, 8, 1>>();
}

}  // namespace fp4::sm80
