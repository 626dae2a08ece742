// These kernels add up each token's expert outputs, in float32 and in slot order.
#pragma once

#include "moe/params.cuh"

namespace fp4::moe {

constexpr int kCombineThreads = 512;  // A pipelined CTA with more would run out of registers.

__device__ __forceinline__ void store_vector(const MoeParams& layer, void* out, int index,
                                             const Floats& acc) {
  if (layer.out_type == kFloat32) {
    static_cast<float4*>(out)[2 * index] = {acc[0], acc[1], acc[2], acc[3]};
    static_cast<float4*>(out)[2 * index + 1] = {acc[4], acc[5], acc[6], acc[7]};
  } else {
    static_cast<uint4*>(out)[index] =
        layer.out_type == kFloat16 ? from_floats<__half>(acc) : from_floats<__nv_bfloat16>(acc);
  }
}

template <class Value, class Grid>
__device__ __forceinline__ void combine_vector(const MoeParams& layer, const Grid& grid) {
  const int token = grid.row();
  void* const out = layer.rows_of(token).out;

  Floats acc = {};
  for (int first = 0; first < layer.top_k; first += kSlotsAtOnce) {
    int rows[kSlotsAtOnce];
    float weights[kSlotsAtOnce];
    uint4 vectors[kSlotsAtOnce];
    layer.load_rows(rows, token, first);
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const auto* const expert_out = static_cast<const uint4*>(layer.expert_out);
      vectors[i] = rows[i] >= 0 ? __ldg(expert_out + grid.index(rows[i])) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const bool weighted = rows[i] >= 0 && layer.router_weight_mode == kWeightOutput;
      weights[i] = weighted ? layer.weight_of(token * layer.top_k + first + i) : 1;
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      Floats values;
      to_floats<Value>(values, vectors[i]);
      const float weight = rows[i] == kBadId ? NAN : weights[i];
      // The multiply and the add are not fused, so that they round as they do on the CPU.
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j)
        acc[j] = __fadd_rn(acc[j], __fmul_rn(values[j], weight));
    }
  }
  if (out) store_vector(layer, out, grid.vec(), acc);
}

template <class Value>
__global__ void __launch_bounds__(kRowThreads) combine(const __grid_constant__ MoeParams layer) {
  pdl_wait();
  const RowGrid grid(layer.gathered.k);
  if (grid.inside()) combine_vector<Value>(layer, grid);
}

template <class Value>
__global__ void __launch_bounds__(kCombineThreads, 1)
    combine_pipelined(const __grid_constant__ MoeParams layer) {
  pdl_wait();
  const Fp4Pipeline request = *layer.pipeline;
  if (request.has_stalled) return;
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<volatile uint32_t*>(request.wake) = 1;
  const int vectors = layer.gathered.k / kVectorSize, end = request.tokens * vectors;
  const Word tag = stripes::tag_of(request.sequence, request.lane);
  stripes::write(request.reply_progress, tag, end, [&](int position) {
    combine_vector<Value>(layer, FlatPosition{vectors, position, end});
  });
}

}  // namespace fp4::moe
