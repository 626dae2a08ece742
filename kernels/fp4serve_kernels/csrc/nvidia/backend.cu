// CUTLASS behind our interface. A small kernel describes the groups to it, on the device.
//
// Its epilogue has one scale a group, and writes through TMA. A call that needs more, or whose rows
// are not aligned, has it write float32 sums to scratch memory, and our epilogue finishes those.
#include "epilogue.cuh"
#include "host/check.h"
#include "kernels/kernels.h"
#include "nvidia/grouped.h"

namespace fp4::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kFinishRows = 16, kMaxFinishCtas = 1024;
constexpr int kTmaAlignment = 16;
static_assert(Groups::kCapacity == kMaxGroups);

using Schedule = Scheduler<Tiling<kFinishRows, kFinishRows, kThreads>, kThreads>;

FP4_HOST_DEVICE int64_t sums_across(const Fp4Problem& problem) {
  return round_up<int64_t>(problem.n, kTmaAlignment / sizeof(float));
}

__device__ void describe_operands(Groups& groups, int group, const Tile& whole) {
  const Problem& problem = *whole.problem;
  const Fp4Weights& weights = problem.resident().weights;
  const int64_t chunks = ceil_div(problem.k, kChunkDepth), expert = whole.expert;
  const int64_t a_bytes = packed_row_bytes(problem.k), b_bytes = chunks * kChunkDepth / 2;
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

// With `sums`, the output goes there, unscaled, one problem after another.
__device__ void describe_output(Groups& groups, int group, const Tile& whole, const Launch& launch,
                                float* sums) {
  const Problem& problem = *whole.problem;
  const int64_t across = sums ? sums_across(problem) : problem.n;
  groups.d_strides[group] = {across, {}, {}};
  groups.alpha_pointers[group] = &groups.alphas[group];
  if (sums) {
    for (const Problem* earlier = launch.problems(); earlier < &problem; ++earlier)
      sums += earlier->rows * sums_across(*earlier);
    groups.d[group] = sums + whole.row * across;
    groups.alphas[group] = 1;
  } else {
    with_output(problem, [&](auto* out) { groups.d[group] = out + whole.row * across; });
    groups.alphas[group] = problem.a_global_scale * Terms(whole).of_column(0).scale;
  }
}

__global__ void __launch_bounds__(kThreads)
    describe_kernel(const __grid_constant__ Launch launch, Groups* groups, float* sums) {
  __shared__ Schedule schedule;
  schedule.plan(launch);
  zero_rows_from(schedule.covered_rows(launch), launch);
  for (int group = blockIdx.x * kThreads + threadIdx.x; group < launch.num_groups;
       group += gridDim.x * kThreads) {
    const Tile whole =
        schedule.part_of(group, launch.problem_of(group), {0, schedule.rows_of(group), 0});
    describe_operands(*groups, group, whole);
    describe_output(*groups, group, whole, launch, sums);
  }
}

__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ Launch launch, const Groups* groups) {
  __shared__ Schedule schedule;
  schedule.plan(launch);
  schedule.for_each_tile(launch, [&](const Tile& tile) {
    const Problem& problem = *tile.problem;
    const int column = tile.column + threadIdx.x;
    if (column >= problem.n) return;
    const int group = problem.first_group + tile.expert - problem.first_expert;
    const float* const sums = static_cast<const float*>(groups->d[group]) + column;
    const Terms terms(tile);
    const ColumnTerms own = terms.of_column(column);
    with_output(problem, [&](auto* out) {
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        const float sum = sums[(row - tile.group_row) * sums_across(problem)];
        out[row * problem.n + column] = own.apply(sum, terms.of_row(row));
      }
    });
  });
}

bool cutlass_can_finish(const Job& job) {
  return std::all_of(job.begin(), job.end(), [&](const Fp4Problem& problem) {
    const bool aligned = reinterpret_cast<uintptr_t>(problem.out) % kTmaAlignment == 0;
    return problem.plain && aligned && problem.out_type == job.begin()->out_type;
  });
}

// The workspace holds the Groups, CUTLASS's tensor maps, and any sums.
constexpr int64_t kMapsOffset = round_up<int64_t>(sizeof(Groups), sizeof(CUtensorMap));

int64_t sums_offset(const Job& job) {
  return kMapsOffset + /*a pair=*/2 * job.call.workers * kTensorMapBytesPerCta;
}

int64_t workspace_bytes(const Job& job) {
  int64_t bytes = sums_offset(job);
  if (cutlass_can_finish(job)) return bytes;
  for (const Fp4Problem& problem : job)
    bytes += problem.rows * sums_across(problem) * sizeof(float);
  return bytes;
}

template <int kTile>
void start(const Variant& variant, const Job& job) {
  auto* const groups = reinterpret_cast<Groups*>(job.workspace);
  const bool direct = cutlass_can_finish(job);
  float* const sums = direct ? nullptr : reinterpret_cast<float*>(job.workspace + sums_offset(job));
  const int ctas = job.call.workers * variant.tile_ctas;
  // One CTA is plenty, unless there may be uncovered rows to zero.
  describe_kernel<<<job.call.device_sizes ? ctas : 1, kThreads, 0, job.stream()>>>(job.launch,
                                                                                   groups, sums);
  check(cudaGetLastError(), "describing the groups to CUTLASS");

  const auto gemm = !direct                             ? start_grouped<128, kFloat32>
                    : job.begin()->out_type == kFloat16 ? start_grouped<kTile, kFloat16>
                                                        : start_grouped<kTile, kBFloat16>;
  gemm({groups, job.workspace + kMapsOffset, job.stream(), job.launch.num_groups, ctas,
        job.call.device});
  if (direct) return;
  finish_kernel<<<job.workers_for(kFinishRows, kThreads, kMaxFinishCtas), kThreads, 0,
                  job.stream()>>>(job.launch, groups);
  check(cudaGetLastError(), "finishing CUTLASS's sums");
}

template <int kTile>
Variant variant() {
  constexpr int kCtas = kTile / 128;
  return {{"cutlass", kBlocked, kFloat4, kTile, kTile, kCtas, /*workers=*/0, /*gates=*/false},
          /*only_capability=*/100,
          /*box_rows=*/0,
          [](int multiprocessors) { return multiprocessors / kCtas; },
          start<kTile>,
          workspace_bytes};
}

}  // namespace
}  // namespace fp4::nvidia

std::vector<fp4::Variant> fp4::list_variants() {
  return {nvidia::variant<128>(), nvidia::variant<256>()};
}
