// This kernel converts packed activations to the form that FP4 tensor cores read. Scales go to the
// 128x4 layout, with each group starting a new tile, and codes go to rows whose stride TMA accepts.
// Padding is zeroed.
#include "common/tile_scheduler.cuh"
#include "host/check.h"
#include "host/kernels.h"
#include "ptx/grid.cuh"

namespace fp4 {
namespace {

constexpr int kWarps = 8;  // Each warp writes one tile of scales.
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileK = kWarps * kChunkK;
constexpr int kMaxCtas = 1024;

// Returns the four scales of one row's chunk.
__device__ __forceinline__ uint32_t read_scales(const Problem& problem, int row, int chunk) {
  const int blocks = problem.k / kScaleBlockSize, first = chunk * kChunkSteps;
  const uint8_t* const from = problem.a_scales + int64_t(row) * blocks + first;
  uint32_t word = 0;
  if (blocks % kChunkSteps == 0) {
    word = __ldg(reinterpret_cast<const uint32_t*>(from));
  } else {
    for (int i = 0; i < min(kChunkSteps, blocks - first); ++i) word |= __ldg(from + i) << 8 * i;
  }
  // The host cannot check device memory for negative scales, so they become NaN, which is 0x7F.
  const uint32_t negatives = word >> 7 & 0x01010101;
  return (word | negatives * 0x7F) & 0x7F7F7F7F;
}

__device__ __forceinline__ void write_scales(const Tile& tile) {
  const Problem& problem = *tile.problem;
  const int chunks = ceil_div(problem.k, kChunkK), lane = threadIdx.x % kWarpSize;
  const int chunk = tile.column / kChunkK + threadIdx.x / kWarpSize;
  if (chunk >= chunks) return;
  const auto quarter = [&](int i) {
    const int row = i * kWarpSize + lane;
    return row < tile.rows ? read_scales(problem, tile.row + row, chunk) : 0;
  };
  uint8_t* const to = const_cast<uint8_t*>(problem.token_scales) +
                      (int64_t(tile.scale_tile()) * chunks + chunk) * kScaleTileBytes;
  reinterpret_cast<uint4*>(to)[lane] = {quarter(0), quarter(1), quarter(2), quarter(3)};
}

__device__ __forceinline__ void write_codes(const Tile& tile) {
  using Block = uint64_t;
  static_assert(kTileK == kWarpSize * kScaleBlockSize, "a warp copies the tile's part of a row");
  const Problem& problem = *tile.problem;
  const int blocks = problem.k / kScaleBlockSize,
            padded = packed_row_bytes(problem.k) / sizeof(Block);
  const int block = tile.column / kScaleBlockSize + threadIdx.x % kWarpSize;
  if (block >= padded) return;
  const auto* const from = static_cast<const Block*>(problem.a) + block;
  auto* const to = static_cast<Block*>(const_cast<void*>(problem.tokens)) + block;
  for (int64_t row = tile.row + threadIdx.x / kWarpSize; row < tile.row + tile.rows; row += kWarps)
    to[row * padded] = block < blocks ? from[row * blocks] : 0;
}

__global__ void __launch_bounds__(kThreads)
    swizzle_scales_kernel(const __grid_constant__ LaunchParams launch) {
  using Tiles = Tiling<kScaleTileRows, kScaleTileRows, kTileK>;
  __shared__ TileScheduler<Tiles, kThreads, &Fp4Problem::k> schedule;
  ptx::griddepcontrol_launch_dependents();
  schedule.plan(launch);
  schedule.for_each_tile(launch, [](const Tile& tile) {
    if (tile.problem->token_scales != tile.problem->a_scales) write_scales(tile);
    if (tile.problem->tokens != tile.problem->a) write_codes(tile);
  });
}

}  // namespace

void swizzle_token_scales(const GemmJob& job) {
  const int ctas = job.grid_size(kScaleTileRows, kTileK, kMaxCtas, &Fp4Problem::k);
  swizzle_scales_kernel<<<ctas, kThreads, 0, job.stream()>>>(job.launch);
  check(cudaGetLastError(), "swizzling the activations' scales");
}

}  // namespace fp4
