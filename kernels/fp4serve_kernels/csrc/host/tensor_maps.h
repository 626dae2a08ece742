// This file encodes the tensor maps that the kernels' TMA copies use.
#pragma once

#include <array>
#include <numeric>
#include <utility>

#include "common/params.cuh"
#include "host/driver.h"
#include "host/tensor_map_workaround.h"

namespace fp4 {

// Encodes a map of a contiguous tensor. The extents and the box are in elements, innermost first.
template <class Element, int kRank>
CUtensorMap encode_map(const Element* base, const cuuint64_t (&extents)[kRank],
                       const cuuint32_t (&box)[kRank], CUtensorMapSwizzle swizzle) {
  static_assert(sizeof(Element) <= 2);
  constexpr auto kType =
      sizeof(Element) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  cuuint64_t strides[kRank];
  cuuint32_t steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    strides[i] = extents[i] * (i ? strides[i - 1] : sizeof(Element));
    steps[i] = 1;
  }
  // An array cannot become the return slot, which GCC may align less than the driver requires.
  CUtensorMap map[1];
  const CUresult status = driver::tensor_map_encoder()(
      map, kType, kRank, const_cast<Element*>(base), extents, strides, box, steps,
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("encoding a tensor map: driver error " + std::to_string(status));
  }
  return map[0];
}

// Maps 16-bit values by (k, row). Torch hands out the same addresses step after step, so recent
// maps are cached. A map depends only on these arguments, so it cannot go stale.
inline CUtensorMap values_map(const void* values, cuuint64_t k, cuuint64_t rows,
                              cuuint32_t box_rows) {
  constexpr int kSlots = 61;  // This is prime because addresses and sizes are round numbers.
  using Key = std::array<uint64_t, 4>;
  thread_local std::pair<Key, CUtensorMap> cache[kSlots];
  const Key key{reinterpret_cast<uintptr_t>(values), k, rows, box_rows};
  auto& [cached_key, map] = cache[std::accumulate(key.begin(), key.end(), uint64_t{0}) % kSlots];
  if (cached_key != key) {
    map = encode_map(static_cast<const uint16_t*>(values), {k, rows}, {kChunkK, box_rows},
                     CU_TENSOR_MAP_SWIZZLE_128B);
    cached_key = key;
  }
  return map;
}

template <class Element>
CUtensorMap blackwell_map(const Element* base, const cuuint64_t (&extents)[3],
                          const cuuint32_t (&box)[3], CUtensorMapSwizzle swizzle) {
  CUtensorMap map = encode_map(base, extents, box, swizzle);
  if (sizeof(Element) * extents[0] * extents[1] * extents[2] < kLargeTensorBytes)
    allow_small_tensor(map);
  return map;
}

// Maps packed codes by (byte of a row, row, matrix).
inline CUtensorMap codes_map(const void* codes, cuuint64_t row_bytes, cuuint64_t rows,
                             cuuint64_t matrices, cuuint32_t box_rows) {
  return blackwell_map(static_cast<const uint8_t*>(codes), {row_bytes, rows, matrices},
                       {kChunksPerBox * kChunkK / 2, box_rows, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
}

// Maps 128x4 scales by (0, chunk, tile of 128 rows). The elements are 16-bit because a box is at
// most 256 elements wide.
inline CUtensorMap scales_map(const uint8_t* scales, int k, cuuint64_t tiles_m) {
  constexpr cuuint32_t kElements = kScaleTileBytes / sizeof(uint16_t);
  const cuuint64_t chunks = ceil_div(k, kChunkK);
  return blackwell_map(reinterpret_cast<const uint16_t*>(scales), {kElements, chunks, tiles_m},
                       {kElements, kChunksPerBox, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace fp4
