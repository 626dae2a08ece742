// The C interface: checks nothing that Python has checked, and allocates nothing on the device.
#include <algorithm>
#include <cstring>

#include "host/tensor_maps.h"
#include "kernels/kernels.h"

namespace fp4 {
namespace {

const std::vector<Variant>& all_variants() {
  static const auto all = [] {
    std::vector<Variant> all;
    for (const auto& some :
         {portable_blocked_variants(), portable_fragments_variants(), sm90_variants()}) {
      all.insert(all.end(), some.begin(), some.end());
    }
    return all;
  }();
  return all;
}

template <class Work>
const char* on_device(int device, Work work) {
  thread_local std::string message;
  try {
    check(cudaSetDevice(device), "selecting the GPU");
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

int attribute(cudaDeviceAttr which, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device), "querying the GPU");
  return value;
}

// Returns how many CTAs of the variant the device holds at once.
int load(const Variant& variant, int device) {
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (variant.only_capability && variant.only_capability != capability) return 0;
  check(cudaFuncSetAttribute(variant.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             variant.shared_bytes),
        "loading a kernel");
  int per_sm;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, variant.entry, variant.threads,
                                                      variant.shared_bytes),
        "sizing a kernel's grid");
  return per_sm * attribute(cudaDevAttrMultiProcessorCount, device);
}

// Scratch memory holds the table, if it is too big for the parameters, then unpacked activations.
constexpr int64_t kScratchAlignment = 128;

int64_t table_bytes(const Fp4Call& call) {
  int64_t bytes = call.num_problems * sizeof(Problem);
  for (int i = 0; call.host_sizes && i < call.num_problems; ++i)
    bytes += call.problems[i].groups * sizeof(int);
  return bytes;
}

int64_t spilled_bytes(const Fp4Call& call) {
  const int64_t bytes = table_bytes(call);
  return bytes > Launch::kInlineBytes ? round_up(bytes, kScratchAlignment) : 0;
}

int64_t packed_blocks(const Fp4Problem& problem) {
  return problem.a_scales ? int64_t(problem.rows) * (problem.k / kBlockDepth) : 0;
}

int64_t unpacked_bytes(const Fp4Problem& problem) {
  return round_up<int64_t>(packed_blocks(problem) * kBlockDepth * sizeof(uint16_t),
                           kScratchAlignment);
}

// The GPU spreads a grid evenly over its SMs, but not the first CTAs of one. Idle CTAs would
// therefore crowd the busy ones together, so the grid is no larger than the tiles can be.
int grid_size(const Fp4Call& call, const Variant& variant) {
  int64_t tiles = 0;
  const int32_t* size = call.host_sizes;
  for (int i = 0; i < call.num_problems; ++i) {
    const Fp4Problem& problem = call.problems[i];
    int64_t down = size ? 0 : most_tiles_down(problem.rows, problem.groups, variant.tile_rows);
    for (int group = 0; size && group < problem.groups; ++group)
      down += ceil_div(*size++, variant.tile_rows);
    tiles += down * ceil_div(problem.n, variant.tile_columns);
  }
  return std::min<int64_t>(tiles, call.ctas);
}

void record(void* event, cudaStream_t stream) {
  if (event) check(cudaEventRecord(static_cast<cudaEvent_t>(event), stream), "recording an event");
}

void gemm(const Fp4Call& call) {
  const Variant& variant = all_variants().at(call.variant);
  const auto stream = static_cast<cudaStream_t>(call.stream);
  std::vector<char> spilled(spilled_bytes(call));
  Launch launch{nullptr, call.device_sizes, call.num_problems};
  char* const table = spilled.empty() ? launch.inline_table : spilled.data();

  char* unpacked = static_cast<char*>(call.scratch) + spilled.size();
  int64_t most_blocks = 0;
  for (int i = 0; i < call.num_problems; ++i) {
    const Fp4Problem& given = call.problems[i];
    const auto* tokens = static_cast<const uint16_t*>(given.a_scales ? unpacked : given.a);
    Problem problem{given, tokens, launch.num_groups, launch.num_rows};
    if (variant.needs_tokens_map) problem.tokens_map = tokens_map(problem);
    std::memcpy(table + i * sizeof(Problem), &problem, sizeof(Problem));
    launch.num_groups += given.groups;
    launch.num_rows += given.rows;
    unpacked += unpacked_bytes(given);
    most_blocks = std::max(most_blocks, packed_blocks(given));
  }
  if (call.host_sizes) {
    std::memcpy(table + call.num_problems * sizeof(Problem), call.host_sizes,
                launch.num_groups * sizeof(int));
  }

  record(call.start_event, stream);
  if (!spilled.empty()) {
    carry(call.scratch, table, spilled.size(), stream);
    launch.spilled_table = static_cast<const char*>(call.scratch);
  }
  if (most_blocks) unpack_tokens(launch, variant.operand_type, most_blocks, stream);
  variant.entry<<<grid_size(call, variant), variant.threads, variant.shared_bytes, stream>>>(
      launch);
  check(cudaGetLastError(), "launching the GEMM");
  record(call.end_event, stream);
}

}  // namespace
}  // namespace fp4

using namespace fp4;

int32_t fp4_variant_count() { return all_variants().size(); }

const char* fp4_open(int32_t device, Fp4Variant* variants) {
  return on_device(device, [&] {
    for (const Variant& variant : all_variants()) {
      *variants = variant;
      variants++->ctas = load(variant, device);
    }
  });
}

const char* fp4_pack(const Fp4Weights* weights, const uint8_t* codes, const uint8_t* scales,
                     int32_t first_expert, int32_t count, int32_t device, void* stream) {
  return on_device(device, [&] {
    pack_fragments(*weights, codes, scales, first_expert, count, static_cast<cudaStream_t>(stream));
  });
}

const char* fp4_describe(const Fp4Weights* weights, void* descriptor, int32_t device,
                         void* stream) {
  return on_device(device, [&] {
    const WeightDescriptor resident{
        weights->layout == kFragments ? weights_map(*weights) : CUtensorMap{}, *weights};
    carry(descriptor, &resident, sizeof(resident), static_cast<cudaStream_t>(stream));
  });
}

int64_t fp4_scratch_bytes(const Fp4Call* call) {
  int64_t bytes = spilled_bytes(*call);
  for (int i = 0; i < call->num_problems; ++i) bytes += unpacked_bytes(call->problems[i]);
  return bytes;
}

const char* fp4_gemm(const Fp4Call* call) {
  return on_device(call->device, [&] { gemm(*call); });
}
