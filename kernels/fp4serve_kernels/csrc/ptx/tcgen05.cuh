// These wrap Blackwell's tensor cores and their memory, TMEM. They need sm_100a.
//
// TMEM is 128 lanes by 512 columns of 32 bits. With kCtas = 2, the leader of a pair issues each
// copy, MMA and commit, and it acts on both CTAs at the same addresses.
#pragma once

#include "ptx/mbarrier.cuh"

namespace fp4::ptx {

constexpr uint32_t kTmemLaneStride = 1 << 16;  // An address is lane * this + column.

// Describes K-major rows in shared memory, which come in groups of eight.
__device__ __forceinline__ uint64_t matrix_descriptor(const void* start, uint64_t group_bytes,
                                                      uint64_t swizzle) {
  constexpr uint64_t kVersion = 1;
  constexpr uint32_t kOffsetInCta = 0x3FFFF;  // The bits above these hold the CTA's rank.
  return swizzle << 61 | kVersion << 46 | group_bytes / 16 << 32 |
         (shared_address(start) & kOffsetInCta) / 16;
}

// Describes rows of 128 swizzled bytes, which must start on a multiple of 1024.
__device__ __forceinline__ uint64_t codes_descriptor(const void* rows, int byte_in_row) {
  constexpr uint64_t kSwizzle128 = 2;
  return matrix_descriptor(rows, 8 * 128, kSwizzle128) + byte_in_row / 16;
}

// Describes a tile of 128x4 scales, which is copied as 32 rows of 16 bytes.
__device__ __forceinline__ uint64_t scales_descriptor(const void* tile) {
  return matrix_descriptor(tile, 8 * 16, /*swizzle=*/0);
}

// Fields left at 0 mean dense, K-major, not negated, and e4m3 scales.
__host__ __device__ constexpr uint32_t instruction_descriptor(uint32_t m, uint32_t n) {
  constexpr uint32_t kE2M1 = 1;
  return m / 128 << 27 | n / 8 << 17 | kE2M1 << 10 | kE2M1 << 7;
}
static_assert(instruction_descriptor(128, 64) == 0x08100480);
static_assert(instruction_descriptor(256, 128) == 0x10200480);

// One whole warp in each CTA must call this. `address` must be in shared memory.
template <int kCtas>
__device__ __forceinline__ void tcgen05_alloc(uint32_t& address, int columns) {
  asm volatile(
      "tcgen05.alloc.cta_group::%2.sync.aligned.shared::cta.b32 [%0], %1;\n"
      "tcgen05.relinquish_alloc_permit.cta_group::%2.sync.aligned;" ::"r"(shared_address(&address)),
      "r"(columns), "n"(kCtas)
      : "memory");
}

template <int kCtas>
__device__ __forceinline__ void tcgen05_dealloc(uint32_t address, int columns) {
  asm volatile("tcgen05.dealloc.cta_group::%2.sync.aligned.b32 %0, %1;" ::"r"(address),
               "r"(columns), "n"(kCtas)
               : "memory");
}

// Copies a tile of scales to four columns: those of row r land in column r / 32.
template <int kCtas>
__device__ __forceinline__ void tcgen05_cp(uint32_t to, uint64_t tile) {
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(tile), "n"(kCtas)
               : "memory");
}

struct MmaOperand {
  uint64_t codes;   // This is a matrix descriptor.
  uint32_t scales;  // This is a TMEM address.
};

// d[M x N] = a[M x 64] b[N x 64]^T, plus d if `accumulate`. Row m of d is lane m.
template <int kCtas>
__device__ __forceinline__ void tcgen05_mma(uint32_t d, MmaOperand a, MmaOperand b,
                                            uint32_t instruction, bool accumulate) {
  asm volatile(
      "{\n"
      ".reg .pred accumulate;\n"
      "setp.ne.b32 accumulate, %6, 0;\n"
      "tcgen05.mma.cta_group::%7.kind::mxf4nvf4.block_scale.scale_vec::4X "
      "[%0], %1, %2, %3, [%4], [%5], accumulate;\n"
      "}" ::"r"(d),
      "l"(a.codes), "l"(b.codes), "r"(instruction), "r"(a.scales), "r"(b.scales),
      "r"(int(accumulate)), "n"(kCtas)
      : "memory");
}

// Arrives on the barrier in each CTA, once this thread's earlier copies and MMAs are done.
template <int kCtas>
__device__ __forceinline__ void tcgen05_commit(Mbarrier& barrier) {
  if constexpr (kCtas == 1) {
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            shared_address(&barrier))
        : "memory");
  } else {
    constexpr uint16_t kBothRanks = 0b11;
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 "
        "[%0], %1;" ::"r"(shared_address(&barrier)),
        "h"(kBothRanks)
        : "memory");
  }
}

#define FP4_EIGHT(i)                                                                          \
  "=f"(d[i]), "=f"(d[i + 1]), "=f"(d[i + 2]), "=f"(d[i + 3]), "=f"(d[i + 4]), "=f"(d[i + 5]), \
      "=f"(d[i + 6]), "=f"(d[i + 7])

// Each thread of a warp reads 32 columns of its own lane, and waits for them. Warp w can reach
// only the 32 lanes from 32 x (w % 4).
__device__ __forceinline__ void tcgen05_ld(float (&d)[32], uint32_t address) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];\n"
      "tcgen05.wait::ld.sync.aligned;"
      : FP4_EIGHT(0), FP4_EIGHT(8), FP4_EIGHT(16), FP4_EIGHT(24)
      : "r"(address)
      : "memory");
}

#undef FP4_EIGHT

// A barrier orders tcgen05 instructions only with one of these on each side of it.
__device__ __forceinline__ void tcgen05_fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}

__device__ __forceinline__ void tcgen05_fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

}  // namespace fp4::ptx
