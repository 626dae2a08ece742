// The files of the CUTLASS library share this header. That library is optional, and built
// separately.
#pragma once

#include <cuda_runtime.h>

#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "api.h"

namespace fp4::nvidia {

using ScaleLayouts = cutlass::detail::Sm1xxBlockScaledConfig<16>;
using RowStride = cute::Stride<int64_t, cute::_1, cute::_0>;

// Holds CUTLASS's per-group arguments in device memory. A is the tokens, B is the weights, and D is
// the output.
struct GroupArguments {
  static constexpr int kCapacity = 1024;
  template <class T>
  using Each = T[kCapacity];

  Each<cute::Shape<int, int, int>> shapes;
  Each<const cutlass::float_e2m1_t*> a, b;
  Each<const cutlass::float_ue4m3_t*> a_scales, b_scales;
  Each<void*> d;
  Each<RowStride> a_strides, b_strides, d_strides;
  Each<ScaleLayouts::LayoutSF> a_layouts, b_layouts;
  Each<float> powers, factors;  // See common/scale.cuh.
};

// A CTA needs this much room for the tensor maps that it rewrites as it moves between groups.
constexpr int64_t kTensorMapBytesPerCta = 2048;

struct GroupedLaunch {
  GroupArguments* groups;
  void* tensor_maps;
  cudaStream_t stream;
  int num_groups, ctas, device;
};

// Tiles are square: 128 for one CTA, or 256 for a pair.
template <int kTile, Fp4Type kOutType>
void launch_grouped_gemm(const GroupedLaunch& launch);

}  // namespace fp4::nvidia
