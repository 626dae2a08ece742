// This file quantises a GEMM's activations, and writes them in the form that the GEMM reads.
#pragma once

#include "moe/params.cuh"

namespace fp4::moe {

// Holds a vector's codes, and the scale of its block.
struct PackedVector {
  uint32_t codes;
  uint8_t scale;

  __device__ __forceinline__ static PackedVector load(const void* codes, const uint8_t* scales,
                                                      int64_t index) {
    return {__ldg(static_cast<const uint32_t*>(codes) + index), __ldg(scales + index / 2)};
  }

  // A GEMM on the 16-bit tensor cores gets dequantised values, which saves it a kernel.
  __device__ __forceinline__ void store(const Operand& to, int64_t index) const {
    if (!to.scales) {
      static_cast<uint4*>(to.values)[index] = dequantize_word<kBFloat16>(codes, scale);
      return;
    }
    static_cast<uint32_t*>(to.values)[index] = codes;
    if (index % 2 == 0) to.scales[index / 2] = scale;
  }
};

// Whole warps must call this. It adds the number of clipped blocks that count to `*clipped`, unless
// that is null.
__device__ __forceinline__ PackedVector quantize(const Floats& values, float global_scale,
                                                 unsigned long long* clipped, bool counts = true) {
  const QuantizedVector quantized = quantize_vector(values, global_scale);
  if (clipped) {
    const int lanes = __popc(__ballot_sync(kFullMask, counts && quantized.is_clipped));
    if (lanes && threadIdx.x % kWarpSize == 0) atomicAdd(clipped, lanes / 2);
  }
  return {quantized.codes, quantized.scale};
}

}  // namespace fp4::moe
