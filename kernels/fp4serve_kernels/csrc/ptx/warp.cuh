// These tell the compiler what a warp's lanes have in common. elect_one needs sm_90 or later.
#pragma once

#include <stdint.h>

namespace fp4::ptx {

// Marks a value as the same in every lane. Loops and descriptors that depend only on such values
// run on the uniform datapath, which leaves the other datapaths free.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  static_assert(sizeof(T) % sizeof(int) == 0);
  int words[sizeof(T) / sizeof(int)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int& word : words) word = __shfl_sync(0xFFFFFFFF, word, 0);
  memcpy(&value, words, sizeof(T));
  return value;
}

// Returns true in one lane. Unlike `lane == 0`, it lets the code that follows use the uniform
// datapath.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xFFFFFFFF;\n"
      "selp.u32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected;
}

}  // namespace fp4::ptx
