// The part of the C interface that multiplies. It checks nothing that Python has checked, and
// allocates nothing on the device.
#include <cstring>

#include "host/device.h"
#include "host/tensor_maps.h"
#include "kernels/kernels.h"

namespace fp4 {
namespace {

const std::vector<Variant>& all_variants() {
  static const auto all = list_variants();
  return all;
}

// Hands out the call's scratch memory. With none, it only adds up what is asked for.
class Scratch {
 public:
  explicit Scratch(void* start) : start_(reinterpret_cast<uintptr_t>(start)) {}

  template <class T = char>
  T* take(int64_t bytes) {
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

// Activations stay where they are if the variant can read them as they came.
void place_tokens(Problem& problem, Fp4Type operand_type, Scratch& scratch) {
  const int64_t rows = problem.rows;
  problem.tokens = problem.a;
  if (operand_type != kFloat4) {
    if (problem.a_scales) problem.tokens = scratch.take(rows * problem.k * sizeof(uint16_t));
  } else if (problem.a_scales_blocked) {
    problem.token_scales = problem.a_scales;
  } else {
    const int64_t tiles_down = first_scale_tile(problem.rows, problem.groups);
    problem.token_scales =
        scratch.take<uint8_t>(tiles_down * ceil_div(problem.k, kChunkDepth) * kScaleTileBytes);
    if (packed_row_bytes(problem.k) != problem.k / 2)
      problem.tokens = scratch.take(rows * packed_row_bytes(problem.k));
  }
}

void map_tokens(Problem& problem, const Variant& variant) {
  if (variant.operand_type == kFloat4) {
    problem.tokens_map =
        codes_map(problem.tokens, packed_row_bytes(problem.k), problem.rows, 1, variant.box_rows);
    problem.token_scales_map =
        scales_map(problem.token_scales, problem.k, first_scale_tile(problem.rows, problem.groups));
  } else {
    problem.tokens_map = values_map(problem.tokens, problem.k, problem.rows, variant.box_rows);
    problem.few_tokens_map = values_map(problem.tokens, problem.k, problem.rows, kFewTokens);
  }
}

// Fills in the job, all but its table. Gives each problem to `use`, with its index.
template <class Use>
void lay_out(Job& job, const Variant& variant, Scratch& scratch, Use use) {
  Launch& launch = job.launch;
  launch.device_sizes = job.call.device_sizes;
  for (const Fp4Problem& given : job) {
    Problem problem{given, nullptr, nullptr, launch.num_groups, launch.num_rows};
    place_tokens(problem, variant.operand_type, scratch);
    use(problem, launch.num_problems++);
    launch.num_groups += given.groups;
    launch.num_rows += given.rows;
  }
  job.stages_tokens = scratch.used() > 0;
  if (variant.workspace_bytes) job.workspace = scratch.take(variant.workspace_bytes(job));
}

// The size of the table if it is too big for the kernel's parameters, else 0.
int64_t spilled_bytes(const Job& job) {
  int64_t bytes = 0;
  for (const Fp4Problem& problem : job)
    bytes += sizeof(Problem) + (job.call.host_sizes ? problem.groups * sizeof(int) : 0);
  return bytes > Launch::kInlineBytes ? bytes : 0;
}

void gemm(const Fp4Call& call) {
  const Variant& variant = all_variants().at(call.variant);
  Job job{call};
  Scratch scratch(call.scratch);
  std::vector<char> spilled(spilled_bytes(job));
  char* const table = spilled.empty() ? job.launch.inline_table : spilled.data();
  lay_out(job, variant, scratch, [&](Problem& problem, int index) {
    if (variant.box_rows) map_tokens(problem, variant);
    std::memcpy(table + index * sizeof(Problem), &problem, sizeof(Problem));
  });
  if (call.host_sizes) {
    std::memcpy(table + call.num_problems * sizeof(Problem), call.host_sizes,
                job.launch.num_groups * sizeof(int));
  }

  record(call.start_event, job.stream());
  if (!spilled.empty()) {
    char* const copy = scratch.take(spilled.size());
    carry(copy, table, spilled.size(), job.stream());
    job.launch.spilled_table = copy;
  }
  if (job.stages_tokens) {
    variant.operand_type == kFloat4 ? arrange_tokens(job)
                                    : unpack_tokens(job, variant.operand_type);
  }
  variant.start(variant, job);
  record(call.end_event, job.stream());
}

}  // namespace
}  // namespace fp4

using namespace fp4;

int32_t fp4_variant_count() { return all_variants().size(); }

const char* fp4_open(int32_t number, int32_t device, Fp4Variant* opened) {
  const Variant& variant = all_variants()[number];
  *opened = variant;
  return on_device(device, [&] {
    if (!variant.only_capability || variant.only_capability == capability(device))
      opened->workers = variant.load(attribute(cudaDevAttrMultiProcessorCount, device));
  });
}

int64_t fp4_scratch_bytes(const Fp4Call* call) {
  Job job{*call};
  Scratch scratch(nullptr);
  lay_out(job, all_variants()[call->variant], scratch, [](Problem&, int) {});
  scratch.take(spilled_bytes(job));
  return scratch.used();
}

const char* fp4_gemm(const Fp4Call* call) {
  return on_device(call->device, [&] { gemm(*call); });
}

const char* fp4_gemm_with(const Fp4Call* blank, const Fp4Operands* operands) {
  Fp4Problem problem = *blank->problems;
  problem.descriptor = operands->descriptor;
  problem.a = operands->a;
  problem.a_scales = operands->a_scales;
  problem.a_global_scale = operands->a_global_scale;
  problem.out = operands->out;

  Fp4Call call = *blank;
  call.problems = &problem;
  call.device_sizes = operands->device_sizes;
  call.host_sizes = call.device_sizes ? nullptr : reinterpret_cast<const int32_t*>(operands + 1);
  call.scratch = operands->scratch;
  call.stream = operands->stream;
  call.device = operands->device;
  return fp4_gemm(&call);
}
