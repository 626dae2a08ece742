// This kernel reads each token once, quantises it if needed, and writes it to the row of each of
// its slots.
#pragma once

#include "moe/quantize.cuh"

namespace fp4::moe {

template <class Write>
__device__ __forceinline__ void for_each_row(const MoeParams& layer, int token, Write write) {
  for (int first = 0; first < layer.top_k; first += kSlotsAtOnce) {
    int rows[kSlotsAtOnce];
    layer.load_rows(rows, token, first);
#pragma unroll
    for (const int row : rows) {
      if (row >= 0) write(row);
    }
  }
}

// Writes one slot's row scales for both GEMMs.
__device__ __forceinline__ void write_row_scales(const MoeParams& layer, int token, int slot) {
  const int row = __ldg(layer.slot_rows + slot);
  if (row < 0) return;
  if (layer.gathered.row_scales) {
    const float* const scale = layer.x_global_scale + (layer.scale_per_token ? token : 0);
    layer.gathered.row_scales[row] =
        double(layer.x_global_scale ? __ldg(scale) : 1.0f) *
        (layer.router_weight_mode == kWeightGateUp ? layer.weight_of(slot) : 1.0f);
  }
  if (layer.activated.row_scales)
    layer.activated.row_scales[row] = __ldg(layer.down_input_scales + layer.expert_of(slot));
}

template <class Value>
__global__ void __launch_bounds__(kRowThreads) gather(const __grid_constant__ MoeParams layer) {
  pdl_wait();
  const Operand& to = layer.gathered;
  const RowGrid grid(to.k);
  const int token = grid.row();
  const Fp4TokenRows from = layer.rows_of(token);
  if (!from.x) return;
  const auto load_values = [&] {
    return grid.inside() ? __ldg(reinterpret_cast<const uint4*>(from.x) + grid.vec()) : uint4{};
  };

  if (!layer.x_scales && !layer.quantizes()) {
    const uint4 values = load_values();
    if (grid.inside()) {
      for_each_row(layer, token,
                   [&](int row) { static_cast<uint4*>(to.values)[grid.index(row)] = values; });
    }
  } else {
    PackedVector packed{};
    if (!layer.x_scales) {
      Floats values;
      to_floats<Value>(values, load_values());
      if (layer.router_weight_mode == kWeightInput) {
        const float weight = layer.weight_of(token);
#pragma unroll
        for (float& value : values) value *= weight;
      }
      // A token whose slots are all padding may hold anything, so it does not count as clipped.
      bool routed = false;
      for_each_row(layer, token, [&](int) { routed = true; });
      packed = quantize(values, __ldg(layer.x_global_scale), routed ? layer.clipped : nullptr);
    } else if (grid.inside()) {
      packed = PackedVector::load(from.x, from.x_scales, grid.vec());
    }
    if (grid.inside())
      for_each_row(layer, token, [&](int row) { packed.store(to, grid.index(row)); });
  }

  if (to.row_scales || layer.activated.row_scales) {
    for (int i = grid.vec(); i < layer.top_k; i += grid.ctas_per_row * blockDim.x)
      write_row_scales(layer, token, token * layer.top_k + i);
  }
}

}  // namespace fp4::moe
