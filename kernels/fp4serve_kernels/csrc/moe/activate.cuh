// This kernel turns the float32 output of gate and up into the input of down. _moe/cpu.py has
// the CPU's version.
#pragma once

#include "common/swiglu.cuh"
#include "moe/quantize.cuh"

namespace fp4::moe {

// The result replaces `up`.
__device__ __forceinline__ void apply_gate(const MoeParams& layer, const Floats& gate, Floats& up) {
  const auto each = [&](auto function) {
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) up[i] = function(gate[i], up[i]);
  };
  if (layer.activation == kGeglu) {
    constexpr float kRootHalf = 0.70710678f;
    each([](float g, float u) { return g / 2 * (1 + erff(g * kRootHalf)) * u; });
  } else if (layer.activation == kGegluTanh) {  // (1 + tanh(z)) / 2 is the sigmoid of 2z.
    constexpr float kSlope = 1.5957691f, kCubic = 0.044715f;
    each([](float g, float u) { return times_sigmoid(g, kSlope * (g + kCubic * g * g * g)) * u; });
  } else {
    each([&](float g, float u) { return swiglu(layer.swiglu, g, u); });
  }
}

__device__ __forceinline__ void load_floats(Floats& to, const float* from) {
  reinterpret_cast<float4*>(to)[0] = __ldg(reinterpret_cast<const float4*>(from));
  reinterpret_cast<float4*>(to)[1] = __ldg(reinterpret_cast<const float4*>(from) + 1);
}

template <class Value>
__global__ void __launch_bounds__(kRowThreads) activate(const __grid_constant__ MoeParams layer) {
  pdl_wait();
  const Operand& to = layer.activated;
  const RowGrid grid(to.k);
  const int row = grid.row();
  if (row >= __ldg(layer.slot_rows + layer.slots())) return;

  alignas(float4) Floats gate, values = {};
  if (grid.inside() && !layer.gate_up_out) {
    to_floats<Value>(values, static_cast<const uint4*>(to.values)[grid.index(row)]);
  } else if (grid.inside() && layer.activation == kRelu2) {
    load_floats(values, layer.gate_up_out + grid.index(row) * kVectorSize);
#pragma unroll
    for (float& value : values) value = clamp_min(value, 0) * clamp_min(value, 0);
  } else if (grid.inside()) {
    const float* const from =
        layer.gate_up_out + int64_t(row) * 2 * to.k + grid.vec() * kVectorSize;
    load_floats(gate, from);
    load_floats(values, from + to.k);
    apply_gate(layer, gate, values);
  }

  const uint4 rounded = from_floats<Value>(values);
  if (layer.quantizes()) {
    to_floats<Value>(values, rounded);
    const PackedVector packed =
        quantize(values, __ldg(to.row_scales + row), layer.clipped ? layer.clipped + 1 : nullptr);
    if (grid.inside()) packed.store(to, grid.index(row));
  } else if (grid.inside()) {
    static_cast<uint4*>(to.values)[grid.index(row)] = rounded;
  }
}

}  // namespace fp4::moe
