// Adds up each token's results, in float32 and in the order of its slots.
#pragma once

#include "moe/layer.cuh"

namespace fp4::moe {

__device__ __forceinline__ void store_piece(const Layer& layer, int64_t index, const Floats& sums) {
  if (layer.out_type == kFloat32) {
    static_cast<float4*>(layer.out)[2 * index] = {sums[0], sums[1], sums[2], sums[3]};
    static_cast<float4*>(layer.out)[2 * index + 1] = {sums[4], sums[5], sums[6], sums[7]};
  } else {
    static_cast<uint4*>(layer.out)[index] =
        layer.out_type == kFloat16 ? narrow<__half>(sums) : narrow<__nv_bfloat16>(sums);
  }
}

template <class Value>
__global__ void __launch_bounds__(kRowThreads) combine(const __grid_constant__ Layer layer) {
  follow_launch();
  const RowGrid grid(layer.gathered.k);
  if (!grid.inside()) return;
  const int token = grid.row();

  Floats sums = {};
  for (int first = 0; first < layer.top_k; first += kSlotsAtOnce) {
    int rows[kSlotsAtOnce];
    float weights[kSlotsAtOnce];
    uint4 pieces[kSlotsAtOnce];
    layer.load_rows(rows, token, first);
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const auto* const results = static_cast<const uint4*>(layer.results);
      pieces[i] = rows[i] >= 0 ? __ldg(results + grid.index(rows[i])) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      const bool weighted = rows[i] >= 0 && layer.weighing == kWeighResults;
      weights[i] = weighted ? layer.weight_of(token * layer.top_k + first + i) : 1;
    }
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      Floats values;
      widen<Value>(values, pieces[i]);
      const float weight = rows[i] == kBadId ? NAN : weights[i];
      // Not fused, so that the CPU rounds alike.
#pragma unroll
      for (int j = 0; j < kPiece; ++j) sums[j] = __fadd_rn(sums[j], __fmul_rn(values[j], weight));
    }
  }
  store_piece(layer, grid.index(token), sums);
}

}  // namespace fp4::moe
