// This file implements the GEMM functions of the C interface. It repeats none of Python's checks,
// and allocates nothing on the device.
#include <cstring>

#include "host/device.h"
#include "host/kernels.h"
#include "host/tensor_maps.h"

namespace fp4 {
namespace {

const std::vector<KernelEntry>& all_kernels() {
  static const auto all = list_kernels();
  return all;
}

// Allocates from the call's scratch memory. Given a null start, it only adds up the sizes.
class ScratchAllocator {
 public:
  explicit ScratchAllocator(void* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  template <class T = char>
  T* allocate(int64_t bytes) {
    T* const part = reinterpret_cast<T*>(start_ + used_);
    used_ += round_up(bytes, kAlignment);
    return part;
  }

  int64_t used() const { return used_; }

 private:
  static constexpr int64_t kAlignment = 128;

  uintptr_t start_;
  int64_t used_ = 0;
};

// Activations stay in place if the kernel can read them as they are.
void place_tokens(Problem& problem, Fp4Type operand_type, ScratchAllocator& scratch) {
  const int64_t rows = problem.rows;
  problem.tokens = problem.a;
  if (operand_type != kFloat4) {
    if (problem.a_scales) problem.tokens = scratch.allocate(rows * problem.k * sizeof(uint16_t));
  } else if (problem.a_scales_blocked) {
    problem.token_scales = problem.a_scales;
  } else {
    const int64_t tiles_m = first_scale_tile(problem.rows, problem.groups);
    problem.token_scales =
        scratch.allocate<uint8_t>(tiles_m * ceil_div(problem.k, kChunkK) * kScaleTileBytes);
    if (packed_row_bytes(problem.k) != problem.k / 2)
      problem.tokens = scratch.allocate(rows * packed_row_bytes(problem.k));
  }
}

void map_tokens(Problem& problem, const KernelEntry& kernel) {
  if (kernel.operand_type == kFloat4) {
    problem.tokens_map =
        codes_map(problem.tokens, packed_row_bytes(problem.k), problem.rows, 1, kernel.box_rows);
    problem.token_scales_map =
        scales_map(problem.token_scales, problem.k, first_scale_tile(problem.rows, problem.groups));
  } else {
    problem.tokens_map = values_map(problem.tokens, problem.k, problem.rows, kernel.box_rows);
    problem.few_tokens_map = values_map(problem.tokens, problem.k, problem.rows, kFewTokens);
  }
}

// Fills in the job, except for its table. Calls `use` with each problem and its index.
template <class Use>
void plan_job(GemmJob& job, const KernelEntry& kernel, ScratchAllocator& scratch, Use use) {
  LaunchParams& launch = job.launch;
  launch.device_sizes = job.call.device_sizes;
  for (const Fp4Problem& given : job) {
    Problem problem{given, nullptr, nullptr, launch.num_groups, launch.num_rows};
    place_tokens(problem, kernel.operand_type, scratch);
    use(problem, launch.num_problems++);
    launch.num_groups += given.groups;
    launch.num_rows += given.rows;
  }
  job.converts_tokens = scratch.used() > 0;
  if (kernel.workspace_bytes) job.workspace = scratch.allocate(kernel.workspace_bytes(job));
}

// Returns the table's size if it is too big for the kernel's parameters, and otherwise 0.
int64_t spilled_bytes(const GemmJob& job) {
  int64_t bytes = 0;
  for (const Fp4Problem& problem : job)
    bytes += sizeof(Problem) + (job.call.host_sizes ? problem.groups * sizeof(int) : 0);
  return bytes > LaunchParams::kInlineBytes ? bytes : 0;
}

void gemm(const Fp4Call& call) {
  const KernelEntry& kernel = all_kernels().at(call.kernel);
  GemmJob job{call};
  ScratchAllocator scratch(call.scratch);
  std::vector<char> spilled(spilled_bytes(job));
  char* const table = spilled.empty() ? job.launch.inline_table : spilled.data();
  plan_job(job, kernel, scratch, [&](Problem& problem, int index) {
    if (kernel.box_rows) map_tokens(problem, kernel);
    std::memcpy(table + index * sizeof(Problem), &problem, sizeof(Problem));
  });
  if (call.host_sizes) {
    std::memcpy(table + call.num_problems * sizeof(Problem), call.host_sizes,
                job.launch.num_groups * sizeof(int));
  }

  record(call.start_event, job.stream());
  if (!spilled.empty()) {
    char* const copy = scratch.allocate(spilled.size());
    copy_via_params(copy, table, spilled.size(), job.stream());
    job.launch.spilled_table = copy;
  }
  if (job.converts_tokens) {
    kernel.operand_type == kFloat4 ? swizzle_token_scales(job)
                                   : dequantize_tokens(job, kernel.operand_type);
  }
  kernel.run(kernel, job);
  record(call.end_event, job.stream());
}

}  // namespace
}  // namespace fp4

using namespace fp4;

int32_t fp4_kernel_count() { return all_kernels().size(); }

const char* fp4_load_kernel(int32_t number, int32_t device, Fp4KernelInfo* info) {
  const KernelEntry& kernel = all_kernels()[number];
  *info = kernel;
  return on_device(device, [&] {
    if (!kernel.only_capability || kernel.only_capability == capability(device))
      info->max_resident_ctas = kernel.load(attribute(cudaDevAttrMultiProcessorCount, device));
  });
}

int64_t fp4_scratch_bytes(const Fp4Call* call) {
  GemmJob job{*call};
  ScratchAllocator scratch(nullptr);
  plan_job(job, all_kernels()[call->kernel], scratch, [](Problem&, int) {});
  scratch.allocate(spilled_bytes(job));
  return scratch.used();
}

const char* fp4_gemm(const Fp4Call* call) {
  return on_device(call->device, [&] { gemm(*call); });
}

const char* fp4_gemm_with(const Fp4Call* base, const Fp4Operands* operands) {
  Fp4Problem problem = *base->problems;
  problem.descriptor = operands->descriptor;
  problem.a = operands->a;
  problem.a_scales = operands->a_scales;
  problem.a_global_scale = operands->a_global_scale;
  problem.out = operands->out;

  Fp4Call call = *base;
  call.problems = &problem;
  call.device_sizes = operands->device_sizes;
  call.host_sizes = call.device_sizes ? nullptr : reinterpret_cast<const int32_t*>(operands + 1);
  call.scratch = operands->scratch;
  call.stream = operands->stream;
  call.device = operands->device;
  return fp4_gemm(&call);
}
