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

template <Fp4Type kType>
__global__ void unpack_kernel(const __grid_constant__ Launch launch) {
  using Pair = typename Decoder<kType>::Pair;
  const Problem& problem = launch.problems()[blockIdx.y];
  const uint8_t* const scales = problem.a_scales;
  if (!scales) return;
  const auto* const from = static_cast<const uint32_t*>(problem.a);
  auto* const to = reinterpret_cast<uint4*>(const_cast<uint16_t*>(problem.tokens));
  const int64_t words = int64_t(problem.rows) * (problem.k / 8);

  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < words; i += gridDim.x * kThreads) {
    // The host cannot look for negative scales in device memory, so they too spoil their row.
    const uint32_t byte = scales[i / 2];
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

void unpack_tokens(const Launch& launch, Fp4Type type, int64_t blocks, cudaStream_t stream) {
  const dim3 grid(std::min<int64_t>(ceil_div<int64_t>(2 * blocks, kThreads), kMaxCtas),
                  launch.num_problems);
  const auto kernel = type == kFloat16 ? unpack_kernel<kFloat16> : unpack_kernel<kBFloat16>;
  kernel<<<grid, kThreads, 0, stream>>>(launch);
  check(cudaGetLastError(), "unpacking activations");
}

}  // namespace fp4
