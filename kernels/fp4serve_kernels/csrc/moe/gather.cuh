// These kernels read each token once, quantise it if needed, and write it to the row of each of its
// slots.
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

// Whole warps must call this.
template <class Value, class Grid, class Load>
__device__ __forceinline__ void gather_vector(const MoeParams& layer, const Grid& grid, Load load) {
  const Operand& to = layer.gathered;
  const int token = grid.row();
  const Fp4TokenRows from = layer.rows_of(token);
  if (!from.x) return;
  const auto load_values = [&] {
    return grid.inside() ? load(reinterpret_cast<const uint4*>(from.x) + grid.vec()) : uint4{};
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
      packed = quantize(values, __ldg(layer.x_global_scale), layer.clipped, routed);
    } else if (grid.inside()) {
      packed = PackedVector::load(from.x, from.x_scales, grid.vec());
    }
    if (grid.inside())
      for_each_row(layer, token, [&](int row) { packed.store(to, grid.index(row)); });
  }

  if (to.row_scales || layer.activated.row_scales) {
    for (int i = grid.vec(); i < layer.top_k; i += grid.threads_per_row())
      write_row_scales(layer, token, token * layer.top_k + i);
  }
}

template <class Value>
__global__ void __launch_bounds__(kRowThreads) gather(const __grid_constant__ MoeParams layer) {
  pdl_wait();
  gather_vector<Value>(layer, RowGrid(layer.gathered.k), [](const uint4* x) { return __ldg(x); });
}

// `collect` has already waited for each stripe's first step.
template <class Value>
__global__ void __launch_bounds__(stripes::kStepVectors, 1)
    gather_pipelined(const __grid_constant__ MoeParams layer) {
  pdl_wait();
  const Fp4Pipeline request = *layer.pipeline;
  const int vectors = layer.gathered.k / kVectorSize, end = request.tokens * vectors;
  const int done = request.request_progress && !request.has_stalled ? 1 : INT_MAX;
  const Word tag = stripes::tag_of(request.sequence, 0);
  const bool is_whole = stripes::read(request.request_progress, tag, end, done, [&](int position) {
    gather_vector<Value>(layer, FlatPosition{vectors, position, end},
                         [](const uint4* x) { return __ldcv(x); });
  });
  if (!is_whole && threadIdx.x == 0) layer.pipeline->has_stalled = true;
}

}  // namespace fp4::moe
