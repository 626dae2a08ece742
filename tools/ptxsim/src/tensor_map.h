// A CUtensorMap is opaque, so the model keeps the encoder's arguments in its 128 bytes.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace ptxsim {

struct TensorMap {
  static constexpr int kMaxDimensions = 5;
  static constexpr uint16_t kSignature = 0x6D74;
  static constexpr uint64_t kLargeBytes = 128 << 10;

  uint16_t signature;
  uint8_t type, rank, interleave, swizzle, promotion, fill;
  // As on hardware, bit 85 lets a copy touch any of the first kLargeBytes. Some drivers set it on
  // small tensors that are not dense, and so does the model.
  uint64_t : 21, assumes_large : 1, : 42;
  uint64_t base;
  uint64_t extents[kMaxDimensions];
  uint64_t strides[kMaxDimensions - 1];  // These are in bytes, for dimensions 1 and up.
  uint16_t box[kMaxDimensions];
  uint8_t steps[kMaxDimensions];

  int element_bits() const;
  uint32_t row_bytes() const { return box[0] * element_bits() / 8; }
  uint32_t swizzle_span() const;
  uint64_t spanned_bytes() const;

  // Returns the first rule of cuTensorMapEncodeTiled that the map breaks, or null.
  const char* broken_rule() const;

  // Many legal maps use features that the model's copies lack.
  bool is_modelled() const;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

decltype(cuTensorMapEncodeTiled) encode_tensor_map;

}  // namespace ptxsim
