// Packed activations to 16-bit floats, which hold every product of a code and a scale exactly.
// A GEMM reads each activation once per column of tiles, so they are decoded ahead of it.
#include <algorithm>

#include "decode.cuh"
#include "host/check.h"
#include "kernels/kernels.h"

namespace fp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxCtas = 4096;
constexpr uint32_t kNanScale = 0x7F;  // anything above it is negative
constexpr uint32_t kNanPair = 0x7FFF7FFF;

// `block` counts along the rows.
__device__ __forceinline__ int64_t scale_offset(const Problem& problem, int64_t block) {
  if (!problem.a_scales_blocked) return block;
  const int across = problem.k / kBlockDepth;
  return blocked_scale_offset(block / across, block % across, across / kChunkSteps);
}

template <Fp4Type kType>
__global__ void unpack_kernel(const __grid_constant__ Launch launch) {
  using Pair = typename Decoder<kType>::Pair;
  const Problem& problem = launch.problems()[blockIdx.y];
  const uint8_t* const scales = problem.a_scales;
  if (!scales) return;
  const auto* const from = static_cast<const uint32_t*>(problem.a);
  auto* const to = reinterpret_cast<uint4*>(const_cast<void*>(problem.tokens));
  const int64_t words = int64_t(problem.rows) * (problem.k / 8);

  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < words; i += gridDim.x * kThreads) {
    // The host cannot look for negative scales in device memory, so they too spoil their row.
    const uint32_t byte = scales[scale_offset(problem, i / 2)];
    const Pair scale = byte < kNanScale ? Decoder<kType>::scales(byte) : bit_cast<Pair>(+kNanPair);
    uint32_t pairs[4];
    Decoder<kType>::codes(from[i], pairs);
    for (uint32_t& pair : pairs) {
      pair = apply_scale(apply_scale(pair, scale, 0), Pair(kDecodeDeficit, kDecodeDeficit), 0);
    }
    to[i] = {low_halves(pairs[0], pairs[1]), low_halves(pairs[2], pairs[3]),
             high_halves(pairs[0], pairs[1]), high_halves(pairs[2], pairs[3])};
  }
}

}  // namespace

void unpack_tokens(const Job& job, Fp4Type type) {
  int64_t words = 0;
  for (const Fp4Problem& problem : job) {
    if (problem.a_scales) words = std::max(words, int64_t(problem.rows) * (problem.k / 8));
  }
  const dim3 grid(std::min<int64_t>(ceil_div<int64_t>(words, kThreads), kMaxCtas),
                  job.call.num_problems);
  const auto kernel = type == kFloat16 ? unpack_kernel<kFloat16> : unpack_kernel<kBFloat16>;
  kernel<<<grid, kThreads, 0, job.stream()>>>(job.launch);
  check(cudaGetLastError(), "unpacking activations");
}

}  // namespace fp4
