// This kernel fills a slot with a request, and advances the slot's sequence number.
#pragma once

#include "mailbox/call.cuh"

namespace fp4::mailbox {

// Graphs share two slots, and may be replayed on different streams. If each could hold one slot
// while it waited for the other, they would deadlock. So a graph that holds either has both.
__device__ bool claim_slot(const Call& call) {
  constexpr Word kTickets = (Word(1) << 2 * kTicketBits) - 1;
  const bool has_failed = __ldcv(call.has_failed);
  const Word began = nanoseconds();
  for (Word seen = call.group;;) {  // That guess usually saves a load.
    const Word tickets = seen & kTickets;
    const bool is_free = !tickets || (seen - tickets == call.group && !(seen & call.ticket_mask));
    const Word claimed = is_free ? call.group | tickets | call.ticket : seen;
    const Word found = atomicCAS(call.owners, seen, claimed);
    if (has_failed) return false;
    if (call.is_owner(found == seen ? claimed : found)) return true;
    if (found == seen && gives_up(call, began)) return false;
    seen = found;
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

__device__ void store_words(volatile Word* address, Word first, Word second) {
  asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(first), "l"(second)
               : "memory");
}

// A fence after the wake words would cost a trip to the host. If a wake overtook them, it would be
// lost, and the relay would repeat it.
__device__ void post_header(const Call& call, Word sequence) {
  set_wakes(call, 0);
  store_words(call.header + kSequence, sequence, call.shape_value);
}

extern "C" __global__ void __launch_bounds__(kThreads) send(const __grid_constant__ Call call) {
  // A short call's x is then loaded by the time that its slot has been claimed.
  const int copied = call.input_scale || call.pipelines_request ? 0 : call.vectors();
  Round first_round;
  first_round.load(call.values, copied, Share::of_grid());
  if (!__syncthreads_or(threadIdx.x == 0 && claim_slot(call))) {
    if (threadIdx.x == 0) set_wakes(call, 1);
    return;
  }
  const Word sequence = __ldcv(&call.state->sequence) + 1;
  if (call.pipelines_request && blockIdx.x == 0 && threadIdx.x == 0) post_header(call, sequence);
  const Share rest = first_round.store(call.request, copied, Share::of_grid());
  write_routing(call);
  if (call.input_scale) {
    write_quantized(call);
  } else if (call.pipelines_request) {
    stripes::write(
        call.request_progress, stripes::tag_of(sequence, 0), call.vectors(),
        [&](int index) { reinterpret_cast<uint4*>(call.request)[index] = call.values[index]; });
  } else {
    copy(call.request, call.values, copied, rest);
  }
  if (!arrives_last(call)) return;

  const Word clipped = call.input_scale ? atomicExch(&call.state->clipped, 0) : 0;
  if (call.mirror) {
    __threadfence();  // Other GPUs read our memory through our L2, so this is enough for them too.
  } else {
    __threadfence_system();
  }
  call.state->sequence = sequence;
  store_words(call.header + kClipped, clipped, call.mirror ? 0 : sequence);
  if (!call.pipelines_request) post_header(call, sequence);
  // Whoever fails the mailbox sets the wake words afterwards, but we may just have cleared them.
  __threadfence_system();
  if (*call.failure) {
    *call.has_failed = 1;
    set_wakes(call, 1);
  }
}

}  // namespace fp4::mailbox
