// The mma.sync kernel: few rows a group, GEMV, and the fallback on every GPU from sm_80 on.
//
// Weights are the MMA's 16-row operand and tokens its 8-column one. A CTA's eight warps form
// kStrips teams, one per strip of weight rows. The warps of a team take turns along K, a chunk
// each per stage, and add their sums in a fixed order at the end. A narrow tile thus keeps as many
// bytes in flight as a wide one, with no reduction between CTAs.
//
// A Reader knows one resident layout: see portable_blocked.cu and portable_fragments.cu.
#pragma once

#include "accumulators.cuh"
#include "host/persistent.h"
#include "ptx/mma.cuh"
#include "ptx/shared.cuh"

namespace fp4::portable {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMmaTokens = 8;
constexpr int kPieceDepth = 8;  // 16-bit values in one 16-byte copy
constexpr int kChunkPieces = kChunkDepth / kPieceDepth;

// 8 tokens by 64 k, swizzled so that neither rows nor columns of pieces collide in a bank.
struct TokenChunk {
  uint4 pieces[kMmaTokens][kChunkPieces];

  __device__ uint4& at(int token, int piece) { return pieces[token][piece ^ token]; }
};

template <int kTokens_, int kStrips_, int kCtasPerSm_>
struct Config {
  static constexpr int kTokens = kTokens_, kStrips = kStrips_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kTeamWarps = kWarps / kStrips;
  static constexpr int kColumns = kStrips * kStripRows;
  using Sums = Accumulators<kStripFragments, kTokens>;

  struct Stage {
    FragmentChunk weights[kStrips][kTeamWarps];
    TokenChunk tokens[kTeamWarps][kTokens / kMmaTokens];
  };

  // Three CTAs share a Hopper or Blackwell SM, and one still fits the 99 KiB of smaller GPUs.
  static constexpr int kSharedBudget = (kCtasPerSm == 3 ? 75 : 99) * 1024;
  using Schedule = Scheduler<Tiling<kTokens, kMmaTokens, kColumns>, kThreads>;
  static constexpr int kStages = (kSharedBudget - sizeof(Schedule)) / sizeof(Stage);
  static_assert(kWarps % kStrips == 0 && kTokens % kMmaTokens == 0 && kStages >= 3);

  struct Shared {
    union {
      Stage stages[kStages];
      float partial_sums[kTeamWarps > 1 ? kWarps : 1][kStripFragments][kTokens / 2][kWarpSize];
    };
    Schedule schedule;
  };
  static_assert(sizeof(Shared) <= kSharedBudget);
};

// Copies a tile's activations for one stage. Rows beyond the tile keep whatever was there, which
// reaches only sums that are never stored.
template <class C>
__device__ __forceinline__ void copy_tokens(typename C::Stage& stage, const uint16_t* tokens,
                                            int rows, int k, int first_chunk) {
  constexpr unsigned kRowPieces = C::kTeamWarps * kChunkPieces;
  constexpr int kRowsAtOnce = kThreads / kRowPieces;
  const unsigned piece = threadIdx.x % kRowPieces;
  const int depth = first_chunk * kChunkDepth + piece * kPieceDepth;
#pragma unroll
  for (int first = 0; first < C::kTokens; first += kRowsAtOnce) {
    const unsigned token = first + threadIdx.x / kRowPieces;
    if (token >= rows) break;
    TokenChunk& chunk = stage.tokens[piece / kChunkPieces][token / kMmaTokens];
    ptx::cp_async_16(&chunk.at(token % kMmaTokens, piece % kChunkPieces),
                     tokens + int64_t(token) * k + (depth < k ? depth : 0), depth < k);
  }
}

template <class C, class Reader, Fp4Type kType>
__device__ __forceinline__ void multiply_chunk(typename C::Sums& sums, const FragmentChunk& weights,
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
        ptx::mma_m16n8k16<kType>(&sums.sums[f][4 * t], a[f][step], &b[2 * step]);
      }
    }
  }
}

// Leaves the team's total with its first warp.
template <class C>
__device__ __forceinline__ void add_team_sums(typename C::Sums& sums, typename C::Shared& shared) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto each = [&](auto visit) {
#pragma unroll
    for (int f = 0; f < kStripFragments; ++f) {
#pragma unroll
      for (int i = 0; i < C::kTokens / 2; ++i) visit(sums.sums[f][i], f, i);
    }
  };
  each([&](float sum, int f, int i) { shared.partial_sums[warp][f][i][lane] = sum; });
  __syncthreads();
  if (warp % C::kTeamWarps == 0) {
    for (int other = warp + 1; other < warp + C::kTeamWarps; ++other) {
      each([&](float& sum, int f, int i) { sum += shared.partial_sums[other][f][i][lane]; });
    }
  }
  __syncthreads();  // the next tile's copies overwrite the partial sums
}

template <class C, class Reader, Fp4Type kType>
__global__ void __launch_bounds__(kThreads, C::kCtasPerSm)
    gemm(const __grid_constant__ Launch launch) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  follow_launch();
  shared.schedule.plan(launch);
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  const int team = threadIdx.x / kWarpSize / C::kTeamWarps;
  const int turn = threadIdx.x / kWarpSize % C::kTeamWarps;
  shared.schedule.for_each_tile(launch, [&](const Tile& tile) {
    const int k = tile.problem->k, column = tile.column + team * kStripRows;
    const int chunks = ceil_div(k, kChunkDepth);
    const int team_chunks = column < tile.problem->n ? chunks : 0;
    const auto* tokens = static_cast<const uint16_t*>(tile.problem->tokens) + int64_t(tile.row) * k;
    const Reader reader(tile, column);

    // Commits a group even past the end of K, so that a fixed count of them is always pending.
    const auto fill = [&](int slot, int first_chunk) {
      if (first_chunk < chunks) {
        reader.copy(shared.stages[slot].weights[team], first_chunk, team_chunks);
        copy_tokens<C>(shared.stages[slot], tokens, tile.rows, k, first_chunk);
      }
      ptx::cp_async_commit_group();
    };
    constexpr int kAhead = C::kStages - 1;
    for (int slot = 0; slot < kAhead; ++slot) fill(slot, slot * C::kTeamWarps);

    typename C::Sums sums;
    int slot = 0, free_slot = kAhead;
    for (int first_chunk = 0; first_chunk < chunks; first_chunk += C::kTeamWarps) {
      ptx::cp_async_wait_group<kAhead - 1>();
      __syncthreads();  // `slot` has arrived for all, and all are done with `free_slot`
      fill(free_slot, first_chunk + kAhead * C::kTeamWarps);
      if (first_chunk + turn < team_chunks) {
        auto& stage = shared.stages[slot];
        multiply_chunk<C, Reader, kType>(sums, stage.weights[team][turn], stage.tokens[turn],
                                         tile.rows);
      }
      free_slot = slot;
      slot = slot == kAhead ? 0 : slot + 1;
    }

    __syncthreads();  // all are done with the stages
    if constexpr (C::kTeamWarps > 1) add_team_sums<C>(sums, shared);
    if (turn > 0) return;
    const Destination to(tile);
    const auto scale = [&](int token) { return to.terms.of_row(to.row + min(token, to.rows - 1)); };
    sums.store(to, column, [&](int token) { return float2{scale(token), scale(token + 1)}; });
  });
}

template <template <int> class Reader, Fp4Type kType, class C>
Variant variant() {
  using TeamReader = Reader<C::kTeamWarps>;
  return Persistent<gemm<C, TeamReader, kType>, kThreads, typename C::Shared>::variant(
      {TeamReader::kBackend, TeamReader::kLayout, kType, C::kTokens, C::kColumns},
      TeamReader::kOnlyCapability, /*box_rows=*/0);
}

template <template <int> class Reader, class... Configs>
std::vector<Variant> variants_of() {
  return {variant<Reader, kFloat16, Configs>()..., variant<Reader, kBFloat16, Configs>()...};
}

template <template <int> class Reader>
std::vector<Variant> variants() {
  return variants_of<Reader, Config<8, 1, 3>, Config<16, 2, 2>, Config<16, 4, 2>,
                     Config<64, 8, 1>>();
}

}  // namespace fp4::portable
