// This kernel dequantises packed activations to 16-bit floats, which hold every product of a code
// and a scale exactly. A GEMM reads each activation once for every column of tiles, so it is
// cheaper to decode them beforehand.
#include <algorithm>
#include <cstring>

#include "common/decode.cuh"
#include "host/kernels.h"
#include "host/launch_config.h"

namespace fp4 {
namespace {

constexpr int kThreads = 256;
constexpr int kWords = 4;  // A thread loads this many words before it uses any.
constexpr int kMaxCtas = 4096;

// `block` is a row-major index.
__device__ __forceinline__ int64_t scale_offset(const Problem& problem, int64_t block) {
  if (!problem.a_scales_blocked) return block;
  const int blocks_per_row = problem.k / kScaleBlockSize;
  return blocked_scale_offset(block / blocks_per_row, block % blocks_per_row,
                              blocks_per_row / kChunkSteps);
}

// This replaces the LaunchParams of a single problem, whose unused space would take the host 0.4 µs
// to copy.
struct SingleProblem {
  Problem problem;

  __device__ const Problem* problems() const { return &problem; }
};

template <Fp4Type kType, class Table>
__global__ void dequantize_kernel(const __grid_constant__ Table table) {
  pdl_trigger_then_wait();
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
      const int64_t i = min_of(first + j * kThreads, words - 1);
      codes[j] = from[i];
      scale[j] = scales[scale_offset(problem, i / 2)];
    }
#pragma unroll
    for (int j = 0; j < kWords; ++j) {
      const int64_t i = first + j * kThreads;
      if (i < words) to[i] = dequantize_word<kType>(codes[j], scale[j]);
    }
  }
}

template <class Table>
void dequantize(const GemmJob& job, Fp4Type type, const Table& table) {
  int64_t words = 0;
  for (const Fp4Problem& problem : job) {
    if (problem.a_scales) words = std::max(words, int64_t(problem.rows) * (problem.k / 8));
  }
  const dim3 grid(std::min<int64_t>(ceil_div<int64_t>(words, kThreads * kWords), kMaxCtas),
                  job.call.num_problems);
  const auto kernel =
      type == kFloat16 ? dequantize_kernel<kFloat16, Table> : dequantize_kernel<kBFloat16, Table>;
  const bool pdl = use_pdl(job.call.device);
  LaunchConfig(grid, kThreads, 0, job.stream())
      .max_shared_carveout(pdl)
      .pdl(pdl)
      .launch("dequantising activations", kernel, table);
}

}  // namespace

void dequantize_tokens(const GemmJob& job, Fp4Type type) {
  if (job.launch.num_problems > 1 || job.launch.spilled_table)
    return dequantize(job, type, job.launch);
  SingleProblem single;
  std::memcpy(&single.problem, job.launch.inline_table, sizeof(Problem));
  dequantize(job, type, single);
}

}  // namespace fp4
