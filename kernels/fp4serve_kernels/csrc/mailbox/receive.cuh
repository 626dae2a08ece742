// These kernels copy a call's result out of its slot, and free the slot.
#pragma once

#include "mailbox/call.cuh"

namespace fp4::mailbox {

static_assert(stripes::kCount == kWarpSize, "a warp checks every stripe at once");

// A server that pipelines its reply wakes the stream when it starts to write, and this kernel then
// follows it. If no server does, or it stalls, `receive` copies the result instead.
extern "C" __global__ void __launch_bounds__(kThreads) prefetch(const __grid_constant__ Call call) {
  __shared__ Word progress;
  const Word sequence = __ldcv(&call.state->sequence);
  // Closing a mailbox fails it and frees its payloads, among which the progress words lie.
  const bool may_read = threadIdx.x == 0 && !__ldcv(call.has_failed);
  if (may_read) progress = stripes::load_progress(call.reply_progress, blockIdx.x);
  if (!__syncthreads_or(may_read)) return;

  const int lane = stripes::lane_of(progress);
  const Word tag = stripes::tag_of(sequence, lane);
  const int done = stripes::steps_in(progress, tag);
  if (done < 0) return;
  const auto* const reply = reinterpret_cast<const uint4*>(call.replies + lane * call.lane_bytes);
  const bool is_whole =
      stripes::read(call.reply_progress, tag, call.vectors(), done, [&](int index) {
        if (index < call.vectors()) call.values[index] = __ldcv(reply + index);
      });
  if (is_whole && threadIdx.x == 0) call.state->prefetched[blockIdx.x] = tag;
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
    const bool was_sent = call.is_owner(__ldcv(call.owners));
    const Word prefetched = call.pipelines_reply ? __ldcv(call.state->prefetched + threadIdx.x) : 0;
    const bool has_failed = had_failed | failure | !was_sent;
    const bool is_current = answer >> kPartBits == sequence;
    const bool is_relayed = __any_sync(kFullMask, is_current && threadIdx.x == kRelayLane);
    bool is_whole = true, is_prefetched = false;
    for (int part = 0; part < call.parts; ++part) {
      const unsigned lanes = __ballot_sync(kFullMask, answer == (sequence << kPartBits | part));
      if (threadIdx.x == 0) found.lane_of_part[part] = __ffs(lanes) - 1;
      is_whole &= lanes != 0;
      is_prefetched =
          call.pipelines_reply && lanes &&
          __all_sync(kFullMask, prefetched == stripes::tag_of(sequence, __ffs(lanes) - 1));
    }
    if (threadIdx.x == 0) {
      if (has_failed) fail(call, kFailedPrecondition);  // An earlier code stays.
      found.status = has_failed      ? kFailed
                     : is_relayed    ? kFromRelay
                     : is_prefetched ? kPrefetched
                     : is_whole      ? kFromServers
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
    const bool was_sent = call.is_owner(__ldcv(call.owners));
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
  if (found.status == kPrefetched) return;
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
      call.header[kOnHost] = __ldcv(&call.state->sequence);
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
    atomicAnd(call.owners, ~call.ticket_mask);
  }
}

}  // namespace fp4::mailbox
