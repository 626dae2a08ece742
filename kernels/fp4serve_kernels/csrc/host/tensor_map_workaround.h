// This workaround for Blackwell comes from the release notes of NVIDIA's driver 595.71.05.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fp4 {

// Bit 85 of a tensor map lets TMA assume that this much memory follows the tensor's start. Some
// drivers set it on smaller tensors, and copies then fault now and again.
constexpr uint64_t kLargeTensorBytes = 128 << 10;

inline void allow_small_tensor(CUtensorMap& map) { map.opaque[1] &= ~(uint64_t{1} << 85 % 64); }

}  // namespace fp4
