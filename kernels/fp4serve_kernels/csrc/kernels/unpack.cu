// Packed activations to 16-bit floats, which hold every product of a code and a scale exactly.
// A GEMM reads each activation once per column of tiles, so they are decoded ahead of it.
#include <algorithm>
#include <cstring>

#include "decode.cuh"
#include "host/launch_config.h"
#include "kernels/kernels.h"

namespace fp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kWords = 4;  // that a thread loads before it uses any
constexpr int kMaxCtas = 4096;

// `block` counts along the rows.
__device__ __forceinline__ int64_t scale_offset(const Problem& problem, int64_t block) {
  if (!problem.a_scales_blocked) return block;
  const int across = problem.k / kBlockDepth;
  return blocked_scale_offset(block / across, block % across, across / kChunkSteps);
}

// In place of a Launch of one problem, whose empty room would take the host 0.4 µs to copy.
struct Lone {
  Problem problem;

  __device__ const Problem* problems() const { return &problem; }
};

template <Fp4Type kType, class Table>
__global__ void unpack_kernel(const __grid_constant__ Table table) {
  follow_launch_closely();
  const Problem& problem = table.problems()[blockIdx.y];
  const uint8_t* const scales = problem.a_scales;
  if (!scales) return;
  const auto* const from = static_cast<const uint32_t*>(problem.a);
  auto* const to = reinterpret_cast<uint4*>(const_cast<void*>(problem.tokens));
  const int64_t words = int64_t(problem.rows) * (problem.k / 8);

  for (int64_t first = blockIdx.x * kThreads * kWords + threadIdx.x; first < words;
       first += gridDim.x * kThreads * kWords) {
    uint32_t codes[kWords], scale[kWords];
#pragma unroll
    for (int j = 0; j < kWords; ++j) {
      const int64_t i = smaller(first + j * kThreads, words - 1);
      codes[j] = from[i], scale[j] = scales[scale_offset(problem, i / 2)];
    }
#pragma unroll
    for (int j = 0; j < kWords; ++j) {
      const int64_t i = first + j * kThreads;
      if (i < words) to[i] = unpack_word<kType>(codes[j], scale[j]);
    }
  }
}

template <class Table>
void unpack(const Job& job, Fp4Type type, const Table& table) {
  int64_t words = 0;
  for (const Fp4Problem& problem : job) {
    if (problem.a_scales) words = std::max(words, int64_t(problem.rows) * (problem.k / 8));
  }
  const dim3 grid(std::min<int64_t>(ceil_div<int64_t>(words, kThreads * kWords), kMaxCtas),
                  job.call.num_problems);
  const auto kernel =
      type == kFloat16 ? unpack_kernel<kFloat16, Table> : unpack_kernel<kBFloat16, Table>;
  const bool overlaps = overlaps_launches(job.call);
  LaunchConfig(grid, kThreads, 0, job.stream())
      .keeping_shared_memory(overlaps)
      .early(overlaps)
      .launch("unpacking activations", kernel, table);
}

}  // namespace

void unpack_tokens(const Job& job, Fp4Type type) {
  if (job.launch.num_problems > 1 || job.launch.spilled_table) return unpack(job, type, job.launch);
  Lone lone;
  std::memcpy(&lone.problem, job.launch.inline_table, sizeof(Problem));
  unpack(job, type, lone);
}

}  // namespace fp4
