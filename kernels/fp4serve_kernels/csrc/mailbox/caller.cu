// These are the two kernels of a caller that reaches a layer through a mailbox. NVRTC compiles them
// in the caller's process. The client's _bound/cpu.py has the CPU's version.
//
// `send` fills a slot and advances its sequence number. The stream then sleeps on the slot's wake
// words, which holds no SM. Those words are only a hint: `receive` accepts nothing but answers with
// the slot's sequence number, and if it has been woken too soon, one CTA waits for them. Every loop
// that waits ends at a deadline, or as soon as the mailbox has failed.
#include "common/quantize.cuh"

namespace fp4::mailbox {

using Word = unsigned long long;

constexpr int kThreads = 1024, kWarpSize = 32;
constexpr int kUnroll = 4;                 // Each thread has this many loads in flight.
constexpr int kRelayLane = kWarpSize - 1;  // There is an answer for each thread of a warp.
constexpr int kPartBits = 8;               // An answer is a sequence number, and then a part.
constexpr int kPadding = -1;
constexpr unsigned kDeadlineExceeded = 4, kFailedPrecondition = 9;  // These are gRPC's codes.
constexpr unsigned kPauseNanoseconds = 500;

enum Type : int { kFloat16, kBFloat16, kFloat32 };

enum Status : int { kUnknown, kUnanswered, kFromServers, kFromRelay, kFailed };

struct Answers {
  Status status;
  signed char lane_of_part[kWarpSize];
};

// This is private to the caller, and in its GPU's memory.
struct SlotState {
  Word owner;  // It is the ticket of the call between its send and its receive, or 0.
  Word sequence, clipped;
  unsigned arrivals;
  Answers answers;  // Reads of one host address take a microsecond each, so one CTA shares its own.
};

// A slot's part of the control page starts with these words.
enum HeaderWord : int { kSequence, kShape, kClipped, kMirrored };

// _native/caller.py mirrors this field by field.
struct Call {
  SlotState* state;
  unsigned* has_failed;  // This copy of `failure` is on the GPU, where it is quick to read.
  // These are in the control page.
  volatile Word *header, *answers;
  volatile unsigned *wakes, *failure;
  // If the replies are on the GPU, servers repeat their answers there, where they are quick to
  // read.
  volatile Word* near_answers;
  // The relay cannot read a GPU's memory. If the request lies there, it needs a mirror.
  char *request, *mirror;
  const char *replies, *relay_reply;
  Word lane_bytes;
  Word scales_offset, ids_offset, weights_offset, request_bytes;
  Word shape_value, ticket, timeout_nanoseconds;
  uint4* values;  // It is x for `send`, and the result for `receive`.
  const void *ids, *weights;
  int tokens, hidden, top_k, first_expert, experts, parts;
  Type value_type, weights_type;
  float input_scale;   // Unless it is 0, x is quantised with it.
  bool is_x_weighted;  // The router weight multiplies x before it is quantised.
  bool wide_ids;

  __device__ int vectors_per_token() const { return hidden / kVectorSize; }
  __device__ int vectors() const { return tokens * vectors_per_token(); }

  __device__ long long id_of(int entry) const {
    return wide_ids ? static_cast<const long long*>(ids)[entry]
                    : static_cast<const int*>(ids)[entry];
  }
  __device__ bool is_known(long long id) const {
    return id == kPadding || Word(id) - first_expert < Word(experts);
  }
};

__device__ Word nanoseconds() {
  Word now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ float widen(unsigned short bits, Type type) {
  if (type == kBFloat16) return __uint_as_float(unsigned(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ unsigned narrow(float low, float high, Type type) {
  unsigned pair;
  if (type == kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ float weight_of(const Call& call, int entry) {
  if (call.weights_type == kFloat32) return static_cast<const float*>(call.weights)[entry];
  return widen(static_cast<const unsigned short*>(call.weights)[entry], call.weights_type);
}

// Says which items a thread takes, when the whole grid shares a loop or one CTA runs it alone.
struct Share {
  int first, step;

  __device__ static Share of_grid() {
    return {int(blockIdx.x * blockDim.x + threadIdx.x), int(gridDim.x * blockDim.x)};
  }
  __device__ static Share of_cta() { return {int(threadIdx.x), int(blockDim.x)}; }
};

// Its loads bypass the caches, since another process may have written the source.
__device__ void copy(void* to, const void* from, int vectors, Share share) {
  for (int first = share.first; first < vectors; first += kUnroll * share.step) {
    uint4 loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int index = first + i * share.step;
      if (index < vectors) loaded[i] = __ldcv(static_cast<const uint4*>(from) + index);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int index = first + i * share.step;
      if (index < vectors) static_cast<uint4*>(to)[index] = loaded[i];
    }
  }
}

__device__ void set_wakes(const Call& call, unsigned value) {
  for (int part = 0; part < call.parts; ++part) call.wakes[part] = value;
}

__device__ void fail(const Call& call, unsigned code) {
  if (!*call.failure) *call.failure = code;
  *call.has_failed = 1;
  __threadfence_system();
}

// One thread calls this while it waits. It returns true once waiting is of no more use.
__device__ bool gives_up(const Call& call, Word began) {
  if (!*call.failure && nanoseconds() - began < call.timeout_nanoseconds) {
    __nanosleep(kPauseNanoseconds);
    return false;
  }
  fail(call, kDeadlineExceeded);
  return true;
}

// Returns true in thread 0 of the last CTA to call it, which then sees what all have written.
__device__ bool arrives_last(const Call& call) {
  __syncthreads();
  if (threadIdx.x) return false;
  if (gridDim.x == 1) return true;
  __threadfence();
  if (atomicInc(&call.state->arrivals, gridDim.x - 1) != gridDim.x - 1) return false;
  __threadfence();
  return true;
}

// Two graphs that share a slot may be replayed on different streams, and must then take turns.
__device__ bool claim_slot(const Call& call) {
  const bool has_failed = __ldcv(call.has_failed);
  const Word began = nanoseconds();
  while (true) {
    const Word owner = atomicCAS(&call.state->owner, 0, call.ticket);
    if (has_failed) return false;
    if (!owner || owner == call.ticket) return true;
    if (gives_up(call, began)) return false;
  }
}

// An unknown id becomes a known one with a weight of NaN, which makes its token NaN on any server.
__device__ void write_routing(const Call& call) {
  const Share share = Share::of_grid();
  // The threads start from the other end, so that those of a small call each make one load.
  for (int entry = share.step - 1 - share.first; entry < call.tokens * call.top_k;
       entry += share.step) {
    const long long id = call.id_of(entry);
    const float weight = call.is_x_weighted ? 1 : weight_of(call, entry);
    const bool is_known = call.is_known(id);
    reinterpret_cast<int*>(call.request + call.ids_offset)[entry] =
        is_known ? id : call.first_expert;
    reinterpret_cast<float*>(call.request + call.weights_offset)[entry] =
        is_known ? weight : __uint_as_float(~0u);
  }
}

__device__ bool is_routed(const Call& call, int token) {
  bool found = false;
  for (int i = 0; i < call.top_k; ++i) found |= call.id_of(token * call.top_k + i) != kPadding;
  return found;
}

__device__ void write_quantized(const Call& call) {
  const Share share = Share::of_grid();
  const int in_warp = threadIdx.x % kWarpSize;  // Whole warps go round the loop together.
  for (int index = share.first; index - in_warp < call.vectors(); index += share.step) {
    const bool is_inside = index < call.vectors();
    const int token = index / call.vectors_per_token();
    const uint4 loaded = is_inside ? call.values[index] : uint4{};
    const float weight = is_inside && call.is_x_weighted ? weight_of(call, token) : 1;
    Floats values;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      values[i] = widen(reinterpret_cast<const unsigned short*>(&loaded)[i], kBFloat16) * weight;
    const QuantizedVector quantized = quantize_vector(values, call.input_scale);
    if (!is_inside) continue;
    reinterpret_cast<unsigned*>(call.request)[index] = quantized.codes;
    if (index % 2) continue;
    call.request[call.scales_offset + index / 2] = quantized.scale;
    if (quantized.is_clipped && is_routed(call, token)) atomicAdd(&call.state->clipped, 1);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) send(const __grid_constant__ Call call) {
  if (!__syncthreads_or(threadIdx.x == 0 && claim_slot(call))) {
    if (threadIdx.x == 0) set_wakes(call, 1);
    return;
  }
  const Word sequence = __ldcv(&call.state->sequence) + 1;
  write_routing(call);
  if (call.input_scale) {
    write_quantized(call);
  } else {
    copy(call.request, call.values, call.vectors(), Share::of_grid());
  }
  if (!arrives_last(call)) return;

  const Word clipped = call.input_scale ? atomicExch(&call.state->clipped, 0) : 0;
  if (call.mirror) {
    __threadfence();  // Other GPUs read our memory through our L2, so this is enough for them too.
  } else {
    __threadfence_system();
  }
  call.state->sequence = sequence;
  // A fence after these would cost a trip to the host. If a wake overtook them, it would be lost,
  // and the relay would repeat it.
  set_wakes(call, 0);
  call.header[kClipped] = clipped;
  asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(call.header), "l"(sequence),
               "l"(call.shape_value)
               : "memory");
  // Whoever fails the mailbox sets the wake words afterwards, but we may just have cleared them.
  __threadfence_system();
  if (*call.failure) {
    *call.has_failed = 1;
    set_wakes(call, 1);
  }
}

// The first warp reads the answers for the whole CTA, from the GPU or in one trip to the host.
__device__ Status read_answers(const Call& call, Answers& found, bool is_near = false) {
  if (threadIdx.x < kWarpSize) {
    // Closing a mailbox fails it and frees its payloads, among which the near answers lie.
    const bool had_failed = __ldcv(call.has_failed);
    const Word answer = had_failed ? 0 : (is_near ? call.near_answers : call.answers)[threadIdx.x];
    const unsigned failure = is_near ? 0 : *call.failure;
    const Word sequence = __ldcv(&call.state->sequence);
    // Without its own send, a call would take the answer to the one before.
    const bool was_sent = __ldcv(&call.state->owner) == call.ticket;
    const bool has_failed = had_failed | failure | !was_sent;
    const bool is_current = answer >> kPartBits == sequence;
    const bool is_relayed = __any_sync(kFullMask, is_current && threadIdx.x == kRelayLane);
    bool is_whole = true;
    for (int part = 0; part < call.parts; ++part) {
      const unsigned lanes = __ballot_sync(kFullMask, answer == (sequence << kPartBits | part));
      if (threadIdx.x == 0) found.lane_of_part[part] = __ffs(lanes) - 1;
      is_whole &= lanes != 0;
    }
    if (threadIdx.x == 0) {
      if (has_failed) fail(call, kFailedPrecondition);  // An earlier code stays.
      found.status = has_failed   ? kFailed
                     : is_relayed ? kFromRelay
                     : is_whole   ? kFromServers
                                  : kUnanswered;
    }
  }
  __syncthreads();
  return found.status;
}

// Thread 0 of the first CTA gives what it has read to thread 0 of each other one.
__device__ void give_answers(const Call& call, const Answers& found) {
  volatile Answers& shared = call.state->answers;
  for (int part = 0; part < call.parts; ++part)
    shared.lane_of_part[part] = found.lane_of_part[part];
  __threadfence();
  shared.status = found.status;
}

__device__ void take_answers(const Call& call, Answers& found) {
  const volatile Answers& shared = call.state->answers;
  while (true) {
    const Status status = shared.status;
    const bool was_sent = __ldcv(&call.state->owner) == call.ticket;
    found.status = __ldcv(call.has_failed) | !was_sent ? kFailed : status;
    if (found.status != kUnknown) break;
  }
  for (int part = 0; part < call.parts; ++part)
    found.lane_of_part[part] = shared.lane_of_part[part];
}

// Adds the shards' float32 results in the order of their experts, and rounds once.
__device__ void add_parts(const Call& call, const Answers& found, Share share) {
  for (int index = share.first; index < call.vectors(); index += share.step) {
    Floats sum = {};
#pragma unroll 4
    for (int part = 0; part < call.parts; ++part) {
      const char* const reply = call.replies + found.lane_of_part[part] * call.lane_bytes;
      const float4* const from = reinterpret_cast<const float4*>(reply) + 2 * index;
      const float4 halves[] = {__ldcv(from), __ldcv(from + 1)};
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) sum[i] += reinterpret_cast<const float*>(halves)[i];
    }
    const Type type = call.value_type;
    call.values[index] = {narrow(sum[0], sum[1], type), narrow(sum[2], sum[3], type),
                          narrow(sum[4], sum[5], type), narrow(sum[6], sum[7], type)};
  }
}

__device__ void write_result(const Call& call, const Answers& found, Share share) {
  if (found.status == kFailed) {  // With every bit set, both 16-bit types are NaN.
    for (int index = share.first; index < call.vectors(); index += share.step)
      call.values[index] = {~0u, ~0u, ~0u, ~0u};
  } else if (found.status == kFromRelay) {
    copy(call.values, call.relay_reply, call.vectors(), share);
  } else if (call.parts == 1) {
    const char* const reply = call.replies + found.lane_of_part[0] * call.lane_bytes;
    copy(call.values, reply, call.vectors(), share);
  } else {
    add_parts(call, found, share);
  }
}

// One CTA runs this, so that a server on the same GPU keeps the other SMs.
__device__ void wait_for_answers(const Call& call, Answers& found) {
  if (call.mirror) {
    copy(call.mirror, call.request, call.request_bytes / sizeof(uint4), Share::of_cta());
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence_system();
      call.header[kMirrored] = __ldcv(&call.state->sequence);
    }
  }
  const Word began = nanoseconds();
  do {
    if (threadIdx.x == 0) gives_up(call, began);
    __syncthreads();
  } while (read_answers(call, found) == kUnanswered);
}

extern "C" __global__ void __launch_bounds__(kThreads) receive(const __grid_constant__ Call call) {
  __shared__ Answers found;
  if (!call.near_answers || read_answers(call, found, true) == kUnanswered) {
    __syncthreads();
    if (blockIdx.x == 0) {
      read_answers(call, found);
    } else {
      if (threadIdx.x == 0) take_answers(call, found);
      __syncthreads();
    }
  }
  if (gridDim.x > 1 && blockIdx.x == 0 && threadIdx.x == 0) give_answers(call, found);
  if (found.status != kUnanswered) {
    write_result(call, found, Share::of_grid());
  } else if (blockIdx.x == 0) {
    wait_for_answers(call, found);
    write_result(call, found, Share::of_cta());
  }
  if (arrives_last(call)) {
    if (gridDim.x > 1) {
      call.state->answers.status = kUnknown;
      __threadfence();
    }
    atomicCAS(&call.state->owner, call.ticket, 0);
  }
}

}  // namespace fp4::mailbox
