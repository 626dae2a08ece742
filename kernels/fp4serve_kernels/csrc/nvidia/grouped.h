// What the files of the CUTLASS library share. It is built apart, as an extra.
#pragma once

#include <cuda_runtime.h>

#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "api.h"

namespace fp4::nvidia {

using ScaleLayouts = cutlass::detail::Sm1xxBlockScaledConfig<16>;
using RowStride = cute::Stride<int64_t, cute::_1, cute::_0>;

// CUTLASS's description of a launch, in device memory. A is the tokens, B the weights, D the
// output.
struct Groups {
  static constexpr int kCapacity = 1024;
  template <class T>
  using Each = T[kCapacity];

  Each<cute::Shape<int, int, int>> shapes;
  Each<const cutlass::float_e2m1_t*> a, b;
  Each<const cutlass::float_ue4m3_t*> a_scales, b_scales;
  Each<void*> d;
  Each<RowStride> a_strides, b_strides, d_strides;
  Each<ScaleLayouts::LayoutSF> a_layouts, b_layouts;
  Each<float> alphas;
  Each<const float*> alpha_pointers;
};

// Room for the tensor maps that a CTA rewrites as it moves from group to group.
constexpr int64_t kTensorMapBytesPerCta = 2048;

struct GroupedLaunch {
  Groups* groups;
  void* tensor_maps;
  cudaStream_t stream;
  int num_groups, ctas, device;
};

// Tiles are square: 128 for one CTA, or 256 for a pair.
template <int kTile, Fp4Type kOutType>
void start_grouped(const GroupedLaunch& launch);

}  // namespace fp4::nvidia
