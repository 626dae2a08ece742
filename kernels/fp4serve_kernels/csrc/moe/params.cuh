// This file has the parameters of the kernels around a layer's GEMMs, and maps their threads to
// rows.
#pragma once

#include "common/epilogue.cuh"
#include "common/quantize.cuh"
#include "common/stripes.cuh"
#include "host/launch_config.h"
#include "moe/moe_api.h"

namespace fp4::moe {

constexpr int kRowThreads = 256;  // A CTA that works on one row has at most this many threads.
constexpr int kSlotsAtOnce = 8;   // The loads of this many slots are in flight together.

// These stand in for a slot's expert or row.
constexpr int kPadding = -1, kBadId = -2;

// Points to a GEMM's activations, for the kernel that writes them.
struct Operand {
  void* values;
  uint8_t* scales;
  double* row_scales;
  int k;
};

struct MoeParams : Fp4Moe {
  Operand gathered, activated;
  const float* gate_up_out;  // [rows, gate then up], or null if the GEMM fused the activation
  const void* expert_out;    // [rows, hidden]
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

  // A token that only pads a batch has null rows.
  __device__ __forceinline__ Fp4TokenRows rows_of(int token) const {
    if (token_rows) return token_rows[token];
    const int64_t before = int64_t(token) * gathered.k;
    return {static_cast<const uint8_t*>(x) + (x_scales ? before / 2 : before * 2),
            x_scales + before / (2 * kVectorSize),
            static_cast<uint8_t*>(out) + before * (out_type == kFloat32 ? 4 : 2)};
  }

  // Loads the rows of a token's slots from `first` on. Slots past its last count as padding.
  __device__ __forceinline__ void load_rows(int (&rows)[kSlotsAtOnce], int token, int first) const {
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i)
      rows[i] = first + i < top_k ? __ldg(slot_rows + token * top_k + first + i) : kPadding;
  }
};

// Covers rows of `width` values with one thread for each vector, and a few CTAs for each row.
struct RowGrid {
  int vectors, ctas_per_row;

  __host__ __device__ explicit RowGrid(int width)
      : vectors(width / kVectorSize), ctas_per_row(ceil_div(vectors, kRowThreads)) {}

  int threads() const { return round_up(ceil_div(vectors, ctas_per_row), kWarpSize); }

  __device__ int row() const { return blockIdx.x / ctas_per_row; }
  __device__ int vec() const { return blockIdx.x % ctas_per_row * blockDim.x + threadIdx.x; }
  __device__ bool inside() const { return vec() < vectors; }
  __device__ int threads_per_row() const { return ctas_per_row * blockDim.x; }

  // Returns the index of this thread's vector in `row`, counted from the start of the matrix.
  __device__ int64_t index(int row) const { return int64_t(row) * vectors + vec(); }
};

// Stands in for a RowGrid in a pipelined kernel, whose threads go through the vectors in order.
struct FlatPosition {
  int vectors, position, end;

  // A thread past the end belongs to the last row, as one past the end of a row does in a RowGrid.
  __device__ int row() const { return min(position, end - 1) / vectors; }
  __device__ int vec() const { return position - row() * vectors; }
  __device__ bool inside() const { return position < end; }
  __device__ int threads_per_row() const { return vectors; }
  __device__ int64_t index(int row) const { return int64_t(row) * vectors + vec(); }
};

// These two convert between floats and a 16-byte vector of float16 or bfloat16.
template <class Value>
__device__ __forceinline__ void to_floats(Floats& floats, const uint4& vec) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) floats[i] = reinterpret_cast<const Value*>(&vec)[i];
}

template <class Value>
__device__ __forceinline__ uint4 from_floats(const Floats& floats) {
  uint4 vec;
#pragma unroll
  for (int i = 0; i < kVectorSize; i += 2)
    store_pair(reinterpret_cast<Value*>(&vec) + i, {floats[i], floats[i + 1]});
  return vec;
}

}  // namespace fp4::moe
