// This file implements the functions of the C interface that prepare weights.
#include "host/device.h"
#include "host/kernels.h"
#include "host/tensor_maps.h"

namespace fp4 {
namespace {

constexpr int kFirstWithTma = 90;

WeightDescriptor make_descriptor(const Fp4Weights& weights, bool has_tma) {
  if (weights.layout == kFragments || !has_tma) return {{}, {}, weights};
  const cuuint64_t row_bytes = round_up<int64_t>(weights.k, kChunkK) / 2;
  const cuuint64_t tiles_m = cuuint64_t(weights.experts) * ceil_div(weights.n, kScaleTileRows);
  return {codes_map(weights.codes, row_bytes, weights.n, weights.experts, kScaleTileRows),
          scales_map(weights.scales, weights.k, tiles_m), weights};
}

}  // namespace
}  // namespace fp4

using namespace fp4;

const char* fp4_repack_weights(const Fp4Weights* weights, const uint8_t* codes,
                               const uint8_t* scales, int32_t first_expert, int32_t count,
                               int32_t device, void* stream) {
  return on_device(device, [&] {
    repack_weights(*weights, codes, scales, first_expert, count, static_cast<cudaStream_t>(stream));
  });
}

const char* fp4_write_descriptors(const Fp4Weights* weights, int32_t count, void* descriptors,
                                  int32_t device, void* stream) {
  return on_device(device, [&] {
    const bool has_tma = capability(device) >= kFirstWithTma;
    std::vector<WeightDescriptor> all;
    for (int i = 0; i < count; ++i) all.push_back(make_descriptor(weights[i], has_tma));
    copy_via_params(descriptors, all.data(), count * sizeof(WeightDescriptor),
                    static_cast<cudaStream_t>(stream));
  });
}
