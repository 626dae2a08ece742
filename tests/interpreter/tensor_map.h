// A CUtensorMap is opaque, so the model keeps the encoder's arguments in its 128 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace interpreter {

struct TensorMap {
  static constexpr int kMostDimensions = 5;
  static constexpr uint16_t kSignature = 0x6D74;
  static constexpr uint64_t kLargeBytes = 128 << 10;

  uint16_t signature;
  uint8_t type, rank, interleave, swizzle, promotion, fill;
  // Bit 85, as on hardware: a copy may touch any of the first kLargeBytes. Some drivers set it on
  // small tensors that are not dense, and so does the model.
  uint64_t : 21, assumes_large : 1, : 42;
  uint64_t base;
  uint64_t extents[kMostDimensions];
  uint64_t strides[kMostDimensions - 1];  // in bytes, of dimensions 1 and up
  uint16_t box[kMostDimensions];
  uint8_t steps[kMostDimensions];

  int element_bits() const;
  uint32_t row_bytes() const { return box[0] * element_bits() / 8; }
  uint32_t swizzle_span() const;
  uint64_t spanned_bytes() const;

  // The first rule of cuTensorMapEncodeTiled that the map breaks, or null.
  const char* broken_rule() const;

  // Many legal maps use features that the model's copies lack.
  bool is_modelled() const;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

decltype(cuTensorMapEncodeTiled) encode_tensor_map;

}  // namespace interpreter
