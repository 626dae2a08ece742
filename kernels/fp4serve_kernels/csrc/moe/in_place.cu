// These two kernels go around a layer whose tokens stay in the buffers of several requests.
//
// The first tells the layer where each token lies, and copies the routing, since a request's owner
// could rewrite it at any moment. The second tells each owner that its results are there, and then
// tells the host. So such a batch needs no copy and no event, and one graph serves any buffers.
#include "host/device.h"
#include "moe/in_place_api.h"
#include "moe/params.cuh"

namespace fp4::moe {
namespace {

constexpr int kCollectThreads = 1024;
constexpr int kAnnounceThreads = kMaxGroups;  // There is a thread for each expert and source.

// The first warp runs this. The routing has arrived once every stripe has made its first step.
__device__ __forceinline__ void start_pipeline(const Fp4InPlace& batch, Fp4Pipeline request) {
  static_assert(stripes::kCount == kWarpSize);
  const int stripe = threadIdx.x;
  int done = 1;
  if (request.request_progress) {
    const Word tag = stripes::tag_of(request.sequence, 0);
    done = stripes::await_steps(request.request_progress, stripe, tag, 1, nanoseconds());
  }
  request.has_stalled = __any_sync(kFullMask, done < 1);
  if (stripe == 0) *batch.pipeline = request;
  // These tell a caller that can follow a reply to expect one, and in which lane.
  request.reply_progress[stripe * stripes::kWordStride] =
      stripes::tag_of(request.sequence, request.lane);
}

// Each source has one CTA, since reads of one host address take turns, at a microsecond each.
__global__ void __launch_bounds__(kCollectThreads, 1)
    collect(const __grid_constant__ Fp4InPlace batch) {
  __shared__ Fp4Source source;
  pdl_wait();
  const int source_bytes = batch.pipeline ? sizeof(Fp4Source) : offsetof(Fp4Source, pipeline);
  if (threadIdx.x < source_bytes / sizeof(uint64_t)) {
    reinterpret_cast<uint64_t*>(&source)[threadIdx.x] =
        __ldcv(reinterpret_cast<const uint64_t*>(batch.sources + blockIdx.x) + threadIdx.x);
  } else if (threadIdx.x == kWarpSize && blockIdx.x == 0) {
    *batch.tally = {{}, nanoseconds()};
  }
  __syncthreads();
  if (threadIdx.x == 0) batch.signals[blockIdx.x] = source.signal;
  if (batch.pipeline) {
    if (threadIdx.x < kWarpSize) start_pipeline(batch, source.pipeline);
    __syncthreads();
  }

  // The last source is followed by the batch's padding.
  const int tokens = blockIdx.x + 1 < gridDim.x ? source.tokens : batch.tokens - source.first_token;
  const int slots = tokens * batch.top_k, first_slot = source.first_token * batch.top_k;
#pragma unroll 1
  for (int first = threadIdx.x; first < slots; first += kSlotsAtOnce * kCollectThreads) {
    int ids[kSlotsAtOnce];
    float weights[kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const int slot = first + i * kCollectThreads;
      const bool is_given = slot < source.tokens * batch.top_k;
      ids[i] = is_given ? __ldcv(source.ids + slot) : kPadding;
      weights[i] = is_given ? __ldcv(source.weights + slot) : 0;
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const int slot = first + i * kCollectThreads;
      if (slot >= slots) break;
      const bool is_held = unsigned(ids[i]) - batch.first_expert < unsigned(batch.experts);
      batch.ids[first_slot + slot] = is_held ? ids[i] : kPadding;
      batch.weights[first_slot + slot] = weights[i];
    }
  }
#pragma unroll 1
  for (int64_t token = threadIdx.x; token < tokens; token += kCollectThreads) {
    Fp4TokenRows rows{};
    if (token < source.tokens) {
      rows = {source.x + token * batch.x_bytes, source.x_scales + token * batch.scale_bytes,
              source.out + token * batch.out_bytes};
    }
    batch.token_rows[source.first_token + token] = rows;
    if (batch.token_scales) batch.token_scales[source.first_token + token] = source.x_global_scale;
  }
}

__global__ void __launch_bounds__(kAnnounceThreads, 1)
    announce(const __grid_constant__ Fp4InPlace batch) {
  __shared__ int expert_tokens[kAnnounceThreads], routed_tokens, rows;
  expert_tokens[threadIdx.x] = 0;
  if (threadIdx.x == 0) routed_tokens = rows = 0;
  // `collect` has ended, since each kernel after it waited before it let the next one start.
  const Fp4Signal signal =
      threadIdx.x < batch.num_sources ? batch.signals[threadIdx.x] : Fp4Signal{};
  pdl_wait();
  const bool has_stalled = batch.pipeline && batch.pipeline->has_stalled;
  if (signal.answer && !has_stalled) {
    __threadfence_system();
    if (signal.near_answer) *static_cast<volatile uint64_t*>(signal.near_answer) = signal.value;
    *static_cast<volatile uint64_t*>(signal.answer) = signal.value;
    *static_cast<volatile uint32_t*>(signal.wake) = 1;
  }

  __syncthreads();
  for (int token = threadIdx.x; token < batch.tokens; token += kAnnounceThreads) {
    int routed = 0;
#pragma unroll 8
    for (int slot = token * batch.top_k; slot < (token + 1) * batch.top_k; ++slot) {
      const int id = __ldg(batch.ids + slot);
      if (id != kPadding) atomicAdd(&expert_tokens[id - batch.first_expert], 1);
      routed += id != kPadding;
    }
    if (routed) atomicAdd(&routed_tokens, 1);
    atomicAdd(&rows, routed);
  }
  __syncthreads();
  const int experts = __syncthreads_count(expert_tokens[threadIdx.x]);

  Fp4Report& report = *batch.report;
  if (threadIdx.x < batch.experts) report.expert_tokens[threadIdx.x] = expert_tokens[threadIdx.x];
  if (threadIdx.x == 0) {
    report.clipped[0] = batch.tally->clipped[0];
    report.clipped[1] = batch.tally->clipped[1];
    report.has_stalled = has_stalled;
    report.routed_tokens = routed_tokens;
    report.rows = rows;
    report.experts = experts;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    const Word elapsed = max(nanoseconds() - batch.tally->began, Word(1));
    __threadfence_system();
    *static_cast<volatile uint64_t*>(&report.nanoseconds) = elapsed;
  }
}

}  // namespace
}  // namespace fp4::moe

using namespace fp4;
using namespace fp4::moe;

const char* fp4_collect(const Fp4InPlace* batch, int32_t device, void* stream) {
  return on_device(device, [&] {
    LaunchConfig(batch->num_sources, kCollectThreads, 0, static_cast<cudaStream_t>(stream))
        .launch("collecting a batch", collect, *batch);
  });
}

const char* fp4_announce(const Fp4InPlace* batch, int32_t device, void* stream) {
  return on_device(device, [&] {
    LaunchConfig(1, kAnnounceThreads, 0, static_cast<cudaStream_t>(stream))
        .pdl(use_pdl(device))
        .launch("announcing a batch", announce, *batch);
  });
}
