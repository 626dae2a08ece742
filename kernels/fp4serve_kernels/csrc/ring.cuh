// A role's place in a ring of buffers that barriers guard.
#pragma once

namespace fp4 {

// A consumer waits on `parity` for a slot to be full. A producer waits on `parity ^ 1` for it to
// be empty, which on the first lap passes at once.
template <int kSlots>
struct RingCursor {
  int slot = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }

  // By at most a lap.
  __device__ __forceinline__ void advance(int slots) {
    if ((slot += slots) >= kSlots) slot -= kSlots, parity ^= 1;
  }
};

}  // namespace fp4
