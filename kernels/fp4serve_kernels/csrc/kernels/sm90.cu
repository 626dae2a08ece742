// The Hopper kernel, for many rows a group: persistent, warp-specialised, TMA and wgmma.
//
// Weights are wgmma's register operand, decoded on their way from shared memory, and tokens are
// its N side. Each tile uses the narrowest instruction that holds its rows.
//
//   producer thread                               two consumer warpgroups
//   wait empty[s]  <----------------------------  arrive, once the wgmmas that read s are done
//   copy 64 k of tokens and weights to stage s
//   the bytes complete full[s]  --------------->  wait; decode; wgmma
//
// The ring keeps turning across tiles, so the next tile's first stages load during an epilogue.
#include "epilogue.cuh"
#include "host/persistent.h"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"
#include "ring.cuh"

namespace fp4::sm90 {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
constexpr int kThreads = kConsumerThreads + 128;  // registers move between whole warpgroups
constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;
constexpr int kSharedBudget = 227 * 1024;
constexpr int kRowStep = 16;
constexpr int kTokensPerBox = 32;

struct alignas(1024) TokenBox {  // the swizzle repeats every 1024 bytes
  uint16_t values[kTokensPerBox][kChunkDepth];
};

template <int kMaxTokens_, int kWarpFragments_>
struct Config {
  static constexpr int kMaxTokens = kMaxTokens_, kWarpFragments = kWarpFragments_;
  static constexpr int kColumns = kConsumerWarps * kWarpFragments * kFragmentRows;
  static constexpr int kStrips = kColumns / kStripRows;
  static_assert(kStrips % kStripsPerBox == 0);

  using Sums = Accumulators<kWarpFragments, kMaxTokens>;
  using Schedule = Scheduler<Tiling<kMaxTokens, kRowStep, kColumns>, kThreads>;
  using Tokens = TokenBox[ceil_div(kMaxTokens, kTokensPerBox)];
  using Weights = FragmentChunk[kStrips];

  static constexpr int kStageBytes = sizeof(Tokens) + sizeof(Weights) + 2 * sizeof(ptx::Mbarrier);
  static constexpr int kStages = (kSharedBudget - sizeof(Schedule)) / kStageBytes;

  struct Shared {
    Tokens tokens[kStages];
    Weights weights[kStages];
    ptx::Mbarrier full[kStages], empty[kStages];
    Schedule schedule;
  };
  static_assert(sizeof(Shared) <= kSharedBudget);

  using Cursor = RingCursor<kStages>;
};

template <class C>
__device__ __forceinline__ void produce(const Launch& launch, typename C::Shared& shared) {
  typename C::Cursor cursor;
  const Problem* acquired = nullptr;
  shared.schedule.for_each_tile(launch, [&](const Tile& tile) {
    const Problem& problem = *tile.problem;
    const CUtensorMap& weights_map = problem.resident().map;
    if (acquired != &problem) {
      ptx::fence_tensormap_acquire(weights_map);
      if (launch.spilled_table) ptx::fence_tensormap_acquire(problem.tokens_map);
      acquired = &problem;
    }
    // A box may run on into the next group or expert. What it brings from there is never stored.
    const int boxes = ceil_div(tile.rows, kTokensPerBox), chunks = ceil_div(problem.k, kChunkDepth);
    const int first_strip =
        tile.expert * ceil_div(problem.n, kStripRows) + tile.column / kStripRows;
    for (int chunk = 0; chunk < chunks; ++chunk, cursor.advance()) {
      ptx::Mbarrier& full = shared.full[cursor.slot];
      shared.empty[cursor.slot].wait(cursor.parity ^ 1);
      full.arrive_expect_tx(boxes * sizeof(TokenBox) + sizeof(typename C::Weights));
      for (int strip = 0; strip < C::kStrips; strip += kStripsPerBox) {
        ptx::tma_load(&shared.weights[cursor.slot][strip], weights_map, full, 0, chunk,
                      first_strip + strip);
      }
#pragma unroll 1
      for (int box = 0; box < boxes; ++box) {
        ptx::tma_load(&shared.tokens[cursor.slot][box], problem.tokens_map, full,
                      chunk * kChunkDepth, tile.row + box * kTokensPerBox);
      }
    }
  });
}

template <class C, int kTokens>
__device__ __forceinline__ void pin(typename C::Sums& sums) {
#pragma unroll
  for (int i = 0; i < C::kWarpFragments * kTokens / 2; ++i) {
    ptx::pin(sums.sums[i % C::kWarpFragments][i / C::kWarpFragments]);
  }
}

// One step's wgmmas run while the next step's weights are decoded into the other set of registers.
// None is left in flight from one chunk to the next: ptxas would then reserve its operands
// throughout the kernel, once for each height, and run out. The other warpgroup fills the gap.
template <class C, Fp4Type kType, int kTokens>
__device__ __forceinline__ void multiply(typename C::Sums& sums, typename C::Shared& shared,
                                         typename C::Cursor& cursor, int chunks) {
  const int lane = threadIdx.x % kWarpSize;
  PackedFragment<kType> packed[C::kWarpFragments];
  uint32_t a[2][C::kWarpFragments][4];

  const auto load = [&](typename C::Cursor at) {
    shared.full[at.slot].wait(at.parity);
#pragma unroll
    for (int f = 0; f < C::kWarpFragments; ++f) {
      const unsigned fragment = threadIdx.x / kWarpSize * C::kWarpFragments + f;
      packed[f].load(shared.weights[at.slot][fragment / kStripFragments],
                     fragment % kStripFragments, lane);
    }
  };
  const auto decode = [&](int step) {
#pragma unroll
    for (int f = 0; f < C::kWarpFragments; ++f) {
      packed[f].decode(step, a[step % 2][f]);
      for (uint32_t& operand : a[step % 2][f]) ptx::pin(operand);
    }
  };

  load(cursor);
  decode(0);
  pin<C, kTokens>(sums);
#pragma unroll 1
  for (int left = chunks; left > 0; --left) {
    const typename C::Cursor current = cursor;
    cursor.advance();
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const uint64_t b = ptx::swizzled_descriptor(shared.tokens[current.slot],
                                                  step * kBlockDepth * sizeof(uint16_t));
      ptx::wgmma_fence();
#pragma unroll
      for (int f = 0; f < C::kWarpFragments; ++f)
        ptx::wgmma_m64k16<kType, kTokens>(sums.sums[f], a[step % 2][f], b);
      ptx::wgmma_commit_group();
      // The last chunk loads itself again, because a branch here would serialise the wgmmas.
      if (step == kChunkSteps - 1) load(left > 1 ? cursor : current);
      if (step > 0) ptx::wgmma_wait_group<1>();
      decode((step + 1) % kChunkSteps);
    }
    ptx::wgmma_wait_group<0>();
    __syncwarp();
    if (lane == 0) shared.empty[current.slot].arrive();
  }
  pin<C, kTokens>(sums);
}

template <class C, Fp4Type kType, int kTokens = kRowStep>
__device__ __forceinline__ void multiply_rows(int rows, typename C::Sums& sums,
                                              typename C::Shared& shared,
                                              typename C::Cursor& cursor, int chunks) {
  if constexpr (kTokens < C::kMaxTokens) {
    if (rows > kTokens)
      return multiply_rows<C, kType, kTokens + kRowStep>(rows, sums, shared, cursor, chunks);
  }
  multiply<C, kType, kTokens>(sums, shared, cursor, chunks);
}

template <class C, Fp4Type kType>
__device__ __forceinline__ void consume(const Launch& launch, typename C::Shared& shared) {
  typename C::Cursor cursor;
  shared.schedule.for_each_tile(launch, [&](const Tile& tile) {
    typename C::Sums sums;
    const int chunks = ptx::uniform(ceil_div(tile.problem->k, kChunkDepth));
    __builtin_assume(chunks > 0);
    multiply_rows<C, kType>(ptx::uniform(tile.rows), sums, shared, cursor, chunks);
    sums.store(tile, tile.column + threadIdx.x / kWarpSize * C::kWarpFragments * kFragmentRows);
  });
}

template <class C, Fp4Type kType>
__global__ void __launch_bounds__(kThreads, 1) gemm(const __grid_constant__ Launch launch) {
  extern __shared__ TokenBox memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  if (threadIdx.x < C::kStages) {
    shared.full[threadIdx.x].init(1);                // the producer, announcing its bytes
    shared.empty[threadIdx.x].init(kConsumerWarps);  // one lane of each
    ptx::fence_mbarrier_init();
  }
  shared.schedule.plan(launch);
  zero_rows_from(shared.schedule.covered_rows(launch), launch);

  if (ptx::uniform(threadIdx.x / kWarpSize) < kConsumerWarps) {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume<C, kType>(launch, shared);
  } else {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (threadIdx.x == kConsumerThreads) produce<C>(launch, shared);
  }
}

template <Fp4Type kType, class C>
Variant variant() {
  return Persistent<gemm<C, kType>, kThreads, typename C::Shared>::variant(
      {"sm90", kFragments, kType, C::kMaxTokens, C::kColumns}, /*only_capability=*/90,
      kTokensPerBox);
}

template <class... Configs>
std::vector<Variant> variants_of() {
  return {variant<kFloat16, Configs>()..., variant<kBFloat16, Configs>()...};
}

}  // namespace
}  // namespace fp4::sm90

std::vector<fp4::Variant> fp4::sm90_variants() {
  return sm90::variants_of<sm90::Config<128, 1>, sm90::Config<176, 2>>();
}
