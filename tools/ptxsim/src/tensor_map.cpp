#include "tensor_map.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <limits>

namespace ptxsim {
namespace {

struct Element {
  int bits;  // This is its width in shared memory.
  bool is_float;
};

// This is indexed by CUtensorMapDataType. The last two types are padded, to 16 bytes for 16 values.
constexpr Element kElements[] = {{8, false},  {16, false}, {32, false}, {32, false},
                                 {64, false}, {64, false}, {16, true},  {32, true},
                                 {64, true},  {16, true},  {32, true},  {32, true},
                                 {32, true},  {4, false},  {8, false},  {8, false}};

// The store saturates, so a value that is too large for its field still breaks the rules.
template <class Field>
void store(Field& field, uint32_t value) {
  field = std::min<uint32_t>(value, std::numeric_limits<Field>::max());
}

const char* broken_padded_rule(const TensorMap& map) {
  const bool six_bits = map.type == CU_TENSOR_MAP_DATA_TYPE_16U6_ALIGN16B;
  if (map.extents[0] % 128 || map.box[0] != 128) return "a padded type needs rows of 128 values";
  if (six_bits && map.interleave) return "6-bit values cannot be interleaved";
  const bool swizzle_allowed = map.swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ||
                               map.swizzle == CU_TENSOR_MAP_SWIZZLE_128B ||
                               map.swizzle == CU_TENSOR_MAP_SWIZZLE_128B_ATOM_32B ||
                               (six_bits && map.swizzle == CU_TENSOR_MAP_SWIZZLE_128B_ATOM_64B);
  return swizzle_allowed ? nullptr : "a padded type cannot have this swizzle";
}

bool is_dense(const TensorMap& map) {
  uint64_t bytes = map.extents[0] * map.element_bits() / 8;
  for (int i = 1; i < map.rank; bytes *= map.extents[i++]) {
    if (map.strides[i - 1] != bytes) return false;
  }
  return true;
}

}  // namespace

int TensorMap::element_bits() const { return kElements[type].bits; }

uint32_t TensorMap::swizzle_span() const {
  return 16 << std::min<int>(swizzle, CU_TENSOR_MAP_SWIZZLE_128B);
}

uint64_t TensorMap::spanned_bytes() const {
  uint64_t bytes = extents[0] * element_bits() / 8;
  for (int i = 1; i < rank; ++i) bytes += (extents[i] - 1) * strides[i - 1];
  return bytes;
}

const char* TensorMap::broken_rule() const {
  if (signature != kSignature) return "these bytes were not encoded as a tensor map";
  if (type >= std::size(kElements) || interleave > CU_TENSOR_MAP_INTERLEAVE_32B ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B_ATOM_64B ||
      promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B ||
      fill > CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA) {
    return "an enumeration is out of range";
  }
  if (rank < (interleave ? 3 : 1) || rank > kMaxDimensions) return "the rank is out of range";

  const bool padded = type >= CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B;
  const int alignment = padded || interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
  if (base % alignment) return "the base address is misaligned";
  for (int i = 0; i < rank; ++i) {
    if (extents[i] < 1 || extents[i] > 1ull << 32) return "an extent is not from 1 to 2^32";
    if (box[i] < 1 || box[i] > 256) return "a box extent is not from 1 to 256";
    if (steps[i] < 1 || steps[i] > 8) return "an element stride is not from 1 to 8";
    if (i && strides[i - 1] % alignment) return "a stride is misaligned";
    if (i && strides[i - 1] >= 1ull << 40) return "a stride is 2^40 or more";
  }
  if (element_bits() == 4 && extents[0] % 2) return "a row of 4-bit values ends inside a byte";
  if (!interleave && box[0] * element_bits() % 128)
    return "a box row is not a multiple of 16 bytes";
  if (!interleave && swizzle && row_bytes() > swizzle_span()) {
    return "a box row is wider than the swizzle";
  }
  if (interleave == CU_TENSOR_MAP_INTERLEAVE_32B && swizzle != CU_TENSOR_MAP_SWIZZLE_32B) {
    return "a 32-byte interleave needs the 32-byte swizzle";
  }
  if (fill && !kElements[type].is_float) return "only floats can be filled with NaN";
  if (assumes_large && spanned_bytes() < kLargeBytes) return "bit 85 is set on a small tensor";
  return padded ? broken_padded_rule(*this) : nullptr;
}

bool TensorMap::is_modelled() const {
  return type < CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B && !interleave && !fill &&
         swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && (!swizzle || row_bytes() == swizzle_span()) &&
         std::count(steps, steps + rank, 1) == rank;
}

CUresult encode_tensor_map(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                           void* base, const cuuint64_t* extents, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* steps,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  TensorMap map{.signature = TensorMap::kSignature, .base = reinterpret_cast<uint64_t>(base)};
  store(map.type, type);
  store(map.rank, rank);
  store(map.interleave, interleave);
  store(map.swizzle, swizzle);
  store(map.promotion, promotion);
  store(map.fill, fill);
  for (int i = 0; i < std::min<int>(map.rank, TensorMap::kMaxDimensions); ++i) {
    map.extents[i] = extents[i];
    if (i) map.strides[i - 1] = strides[i - 1];
    store(map.box[i], box[i]);
    store(map.steps[i], steps[i]);
  }
  const bool aligned = reinterpret_cast<uint64_t>(result) % 64 == 0;
  if (const char* rule = aligned ? map.broken_rule() : "the map is not aligned to 64 bytes") {
    // A CUresult cannot name the rule.
    std::fprintf(stderr, "cuTensorMapEncodeTiled: %s\n", rule);
    return CUDA_ERROR_INVALID_VALUE;
  }
  map.assumes_large = map.spanned_bytes() >= TensorMap::kLargeBytes || !is_dense(map);
  std::memset(result, 0, sizeof(*result));
  std::memcpy(result, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace ptxsim
