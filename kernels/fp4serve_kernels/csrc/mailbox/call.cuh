// This file has the argument of the caller's kernels, and the functions that they share.
#pragma once

#include "common/quantize.cuh"
#include "common/stripes.cuh"

namespace fp4::mailbox {

constexpr int kThreads = stripes::kStepVectors, kWarpSize = 32;
constexpr int kUnroll = 4;                 // Each thread has this many loads in flight.
constexpr int kRelayLane = kWarpSize - 1;  // There is an answer for each thread of a warp.
constexpr int kPartBits = 8;               // An answer is a sequence number, and then a part.
constexpr int kTicketBits = 24;
constexpr int kPadding = -1;
constexpr unsigned kDeadlineExceeded = 4, kFailedPrecondition = 9;  // These are gRPC's codes.
constexpr unsigned kPauseNanoseconds = 500;

enum Type : int { kFloat16, kBFloat16, kFloat32 };

enum Status : int { kUnknown, kUnanswered, kFromServers, kPrefetched, kFromRelay, kFailed };

struct Answers {
  Status status;
  signed char lane_of_part[kWarpSize];
};

// This is private to the caller, and in its GPU's memory.
struct SlotState {
  Word sequence, clipped;
  unsigned arrivals;
  Answers answers;  // Reads of one host address take a microsecond each, so one CTA shares its own.
  Word prefetched[stripes::kCount];  // Each has the tag of the last reply that it took whole.
};

// A slot's part of the control page starts with these words.
enum HeaderWord : int { kSequence, kShape, kClipped, kOnHost };

// _native/caller.py mirrors this field by field.
struct Call {
  SlotState* state;
  // Two slots share this word. It has the ticket of each one's call, from its send to its receive,
  // and above those it names their group, which is one graph or a few that pass calls on.
  Word* owners;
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
  Word *request_progress, *reply_progress;
  Word scales_offset, ids_offset, weights_offset, request_bytes;
  Word shape_value;
  Word ticket, ticket_mask, group;  // These are shifted to their places in `owners`.
  Word timeout_nanoseconds;
  uint4* values;  // It is x for `send`, and the result for `receive`.
  const void *ids, *weights;
  int tokens, hidden, top_k, first_expert, experts, parts;
  Type value_type, weights_type;
  float input_scale;   // Unless it is 0, x is quantised with it.
  bool is_x_weighted;  // The router weight multiplies x before it is quantised.
  bool wide_ids;
  bool pipelines_request, pipelines_reply;

  __device__ bool is_owner(Word word) const { return (word & ticket_mask) == ticket; }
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

// Holds the vectors of one round of a thread's copy.
struct Round {
  uint4 loaded[kUnroll];

  // These loads bypass the caches, since another process may have written the source.
  __device__ void load(const void* from, int vectors, Share share) {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int index = share.first + i * share.step;
      if (index < vectors) loaded[i] = __ldcv(static_cast<const uint4*>(from) + index);
    }
  }

  // Returns the share of the next round.
  __device__ Share store(void* to, int vectors, Share share) const {
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int index = share.first + i * share.step;
      if (index < vectors) static_cast<uint4*>(to)[index] = loaded[i];
    }
    return {share.first + kUnroll * share.step, share.step};
  }
};

__device__ void copy(void* to, const void* from, int vectors, Share share) {
  while (share.first < vectors) {
    Round round;
    round.load(from, vectors, share);
    share = round.store(to, vectors, share);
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

}  // namespace fp4::mailbox
