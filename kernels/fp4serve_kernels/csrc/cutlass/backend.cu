// This file runs CUTLASS behind the C interface. A small kernel builds its per-group arguments on
// the device.
//
// CUTLASS's epilogue applies one scale to each group, and stores through TMA. If a call needs more,
// or its rows are not aligned, CUTLASS writes float32 accumulators to scratch memory, and
// epilogue_kernel finishes them.
#include "common/epilogue.cuh"
#include "cutlass/grouped_gemm.h"
#include "host/check.h"
#include "host/kernels.h"

namespace fp4::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kEpilogueRows = 16, kMaxEpilogueCtas = 1024;
constexpr int kTmaAlignment = 16;
static_assert(GroupArguments::kCapacity == kMaxGroups);

using Schedule = TileScheduler<Tiling<kEpilogueRows, kEpilogueRows, kThreads>, kThreads>;

FP4_HOST_DEVICE int64_t acc_stride(const Fp4Problem& problem) {
  return round_up<int64_t>(problem.n, kTmaAlignment / sizeof(float));
}

__device__ void set_operands(GroupArguments& groups, int group, const Tile& whole) {
  const Problem& problem = *whole.problem;
  const Fp4Weights& weights = problem.weight_descriptor().weights;
  const int64_t chunks = ceil_div(problem.k, kChunkK), expert = whole.expert;
  const int64_t a_bytes = packed_row_bytes(problem.k), b_bytes = chunks * kChunkK / 2;
  const int64_t b_tile = expert * ceil_div(problem.n, kScaleTileRows);
  const auto point = [](auto*& pointer, const void* base, int64_t offset) {
    pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(
        static_cast<const char*>(base) + offset);
  };
  point(groups.a[group], problem.tokens, whole.row * a_bytes);
  point(groups.b[group], weights.codes, expert * problem.n * b_bytes);
  point(groups.a_scales[group], problem.token_scales,
        whole.scale_tile() * chunks * kScaleTileBytes);
  point(groups.b_scales[group], weights.scales, b_tile * chunks * kScaleTileBytes);

  const auto shape = cute::make_shape(whole.rows, problem.n, int(2 * a_bytes));
  groups.shapes[group] = shape;
  groups.a_strides[group] = {2 * a_bytes, {}, {}};
  groups.b_strides[group] = {2 * b_bytes, {}, {}};
  groups.a_layouts[group] = ScaleLayouts::tile_atom_to_shape_SFA(cute::append(shape, 1));
  groups.b_layouts[group] = ScaleLayouts::tile_atom_to_shape_SFB(cute::append(shape, 1));
}

// If `acc` is not null, the unscaled output goes there, one problem after another.
__device__ void set_output(GroupArguments& groups, int group, const Tile& whole,
                           const LaunchParams& launch, float* acc) {
  const Problem& problem = *whole.problem;
  const int64_t stride = acc ? acc_stride(problem) : problem.n;
  groups.d_strides[group] = {stride, {}, {}};
  Scale scale{1, 1};
  if (acc) {
    for (const Problem* earlier = launch.problems(); earlier < &problem; ++earlier)
      acc += earlier->rows * acc_stride(*earlier);
    groups.d[group] = acc + whole.row * stride;
  } else {
    with_output(problem, [&](auto* out) { groups.d[group] = out + whole.row * stride; });
    scale = ScaleBias(whole).scale_of(/*row_scale=*/1, /*half=*/0);
  }
  groups.powers[group] = scale.power;
  groups.factors[group] = scale.factor;
}

__global__ void __launch_bounds__(kThreads)
    set_arguments_kernel(const __grid_constant__ LaunchParams launch, GroupArguments* groups,
                         float* acc) {
  __shared__ Schedule schedule;
  schedule.plan(launch);
  zero_rows_from(schedule.covered_rows(launch), launch);
  for (int group = blockIdx.x * kThreads + threadIdx.x; group < launch.num_groups;
       group += gridDim.x * kThreads) {
    const Tile whole =
        schedule.tile_at(group, launch.problem_of(group), {0, schedule.rows_of(group), 0});
    set_operands(*groups, group, whole);
    set_output(*groups, group, whole, launch, acc);
  }
}

__global__ void __launch_bounds__(kThreads)
    epilogue_kernel(const __grid_constant__ LaunchParams launch, const GroupArguments* groups) {
  __shared__ Schedule schedule;
  schedule.plan(launch);
  schedule.for_each_tile(launch, [&](const Tile& tile) {
    const Problem& problem = *tile.problem;
    const int column = tile.column + threadIdx.x;
    if (column >= problem.n) return;
    const int group = problem.first_group + tile.expert - problem.first_expert;
    const float* const acc = static_cast<const float*>(groups->d[group]) + column;
    const ScaleBias scale_bias(tile);
    const int half = scale_bias.half_of(column);
    const float bias = scale_bias.bias_of(column);
    with_output(problem, [&](auto* out) {
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        const float sum = acc[(row - tile.group_row) * acc_stride(problem)];
        const Scale scale = scale_bias.scale_of(scale_bias.row_scale(row), half);
        out[row * problem.n + column] = scale.apply(sum, bias);
      }
    });
  });
}

bool can_use_cutlass_epilogue(const GemmJob& job) {
  return std::all_of(job.begin(), job.end(), [&](const Fp4Problem& problem) {
    const bool aligned = reinterpret_cast<uintptr_t>(problem.out) % kTmaAlignment == 0;
    return problem.simple_epilogue && aligned && problem.out_type == job.begin()->out_type;
  });
}

// The workspace holds the GroupArguments, CUTLASS's tensor maps, and any accumulators.
constexpr int64_t kMapsOffset = round_up<int64_t>(sizeof(GroupArguments), sizeof(CUtensorMap));

int64_t acc_offset(const GemmJob& job) {
  return kMapsOffset + /*a pair=*/2 * job.call.max_resident_ctas * kTensorMapBytesPerCta;
}

int64_t workspace_bytes(const GemmJob& job) {
  int64_t bytes = acc_offset(job);
  if (can_use_cutlass_epilogue(job)) return bytes;
  for (const Fp4Problem& problem : job) bytes += problem.rows * acc_stride(problem) * sizeof(float);
  return bytes;
}

template <int kTile>
void run(const KernelEntry& kernel, const GemmJob& job) {
  auto* const groups = reinterpret_cast<GroupArguments*>(job.workspace);
  const bool direct = can_use_cutlass_epilogue(job);
  float* const acc = direct ? nullptr : reinterpret_cast<float*>(job.workspace + acc_offset(job));
  const int ctas = job.call.max_resident_ctas * kernel.tile_ctas;
  // One CTA is plenty, unless there may be uncovered rows to zero.
  set_arguments_kernel<<<job.call.device_sizes ? ctas : 1, kThreads, 0, job.stream()>>>(
      job.launch, groups, acc);
  check(cudaGetLastError(), "describing the groups to CUTLASS");

  const auto gemm = !direct                             ? launch_grouped_gemm<128, kFloat32>
                    : job.begin()->out_type == kFloat16 ? launch_grouped_gemm<kTile, kFloat16>
                                                        : launch_grouped_gemm<kTile, kBFloat16>;
  gemm({groups, job.workspace + kMapsOffset, job.stream(), job.launch.num_groups, ctas,
        job.call.device});
  if (direct) return;
  epilogue_kernel<<<job.grid_size(kEpilogueRows, kThreads, kMaxEpilogueCtas), kThreads, 0,
                    job.stream()>>>(job.launch, groups);
  check(cudaGetLastError(), "launching the epilogue after CUTLASS's GEMM");
}

template <int kTile>
KernelEntry kernel_entry() {
  constexpr int kCtas = kTile / 128;
  return {{"cutlass", kBlocked, kFloat4, kTile, kTile, kCtas, /*max_resident_ctas=*/0,
           /*fuses_swiglu=*/false},
          /*only_capability=*/100,
          /*box_rows=*/0,
          [](int multiprocessors) { return multiprocessors / kCtas; },
          run<kTile>,
          workspace_bytes};
}

}  // namespace
}  // namespace fp4::nvidia

std::vector<fp4::KernelEntry> fp4::list_kernels() {
  return {nvidia::kernel_entry<128>(), nvidia::kernel_entry<256>()};
}
