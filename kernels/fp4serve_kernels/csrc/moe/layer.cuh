// The one argument of the kernels around a layer's GEMMs, and how they share out rows.
#pragma once

#include "epilogue.cuh"
#include "host/launch_config.h"
#include "moe/layer_api.h"

namespace fp4::moe {

constexpr unsigned kWholeWarp = 0xFFFFFFFF;
constexpr int kRowThreads = 256;  // at most, in a CTA that works on one row
constexpr int kPiece = 8;         // the neighbouring values that one thread takes
constexpr int kSlotsAtOnce = 8;   // whose loads are in flight together

// In place of a slot's expert or row.
constexpr int kPadding = -1, kBadId = -2;

// A GEMM's activations, as whoever writes them sees them.
struct Operand {
  void* values;
  uint8_t* scales;
  float* row_scales;
  int k;
};

struct Layer : Fp4Moe {
  Operand gathered, activated;
  const float* sums;    // [rows, gate then up]; null if their GEMM applied the activation
  const void* results;  // [rows, hidden]
  int* sizes;
  int experts;

  __host__ __device__ int slots() const { return tokens * top_k; }
  __host__ __device__ bool quantizes() const { return down_input_scales; }

  __device__ __forceinline__ int expert_of(unsigned slot) const {
    const int64_t id = wide_ids ? __ldg(static_cast<const int64_t*>(ids) + slot)
                                : __ldg(static_cast<const int32_t*>(ids) + slot);
    const uint64_t expert = uint64_t(id) - first_expert;
    return expert < uint64_t(experts) ? int(expert) : id == kPadding ? kPadding : kBadId;
  }

  __device__ __forceinline__ float weight_of(int slot) const {
    if (weights_type == kFloat16) return __ldg(static_cast<const __half*>(weights) + slot);
    if (weights_type == kBFloat16) return __ldg(static_cast<const __nv_bfloat16*>(weights) + slot);
    return __ldg(static_cast<const float*>(weights) + slot);
  }

  // Of a token's slots from `first` on. Those past its last count as padding.
  __device__ __forceinline__ void load_rows(int (&rows)[kSlotsAtOnce], int token, int first) const {
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i)
      rows[i] = first + i < top_k ? __ldg(slot_rows + token * top_k + first + i) : kPadding;
  }
};

// A grid covers rows of `width` values with a thread for each piece, and a few CTAs for each row.
struct RowGrid {
  int pieces, ctas_across;

  __host__ __device__ explicit RowGrid(int width)
      : pieces(width / kPiece), ctas_across(ceil_div(pieces, kRowThreads)) {}

  int threads() const { return round_up(ceil_div(pieces, ctas_across), kWarpSize); }

  __device__ int row() const { return blockIdx.x / ctas_across; }
  __device__ int piece() const { return blockIdx.x % ctas_across * blockDim.x + threadIdx.x; }
  __device__ bool inside() const { return piece() < pieces; }

  // This thread's piece of any row, counted from the start of the matrix.
  __device__ int64_t index(int row) const { return int64_t(row) * pieces + piece(); }
};

using Floats = float[kPiece];

// 16-bit values of one type or the other, held as a piece's 16 bytes.
template <class Value>
__device__ __forceinline__ void widen(Floats& floats, const uint4& piece) {
#pragma unroll
  for (int i = 0; i < kPiece; ++i) floats[i] = reinterpret_cast<const Value*>(&piece)[i];
}

template <class Value>
__device__ __forceinline__ uint4 narrow(const Floats& floats) {
  uint4 piece;
#pragma unroll
  for (int i = 0; i < kPiece; i += 2)
    store_pair(reinterpret_cast<Value*>(&piece) + i, {floats[i], floats[i + 1]});
  return piece;
}

}  // namespace fp4::moe
