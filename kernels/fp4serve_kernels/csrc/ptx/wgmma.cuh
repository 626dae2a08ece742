// These wrap the warpgroup-level tensor-core instruction, with A in registers. They need sm_90a.
#pragma once

#include "api.h"
#include "ptx/shared.cuh"

namespace fp4::ptx {

// Describes K-major rows of 128 swizzled bytes, which start on a multiple of 1024.
__device__ __forceinline__ uint64_t swizzled_descriptor(const void* tile) {
  constexpr uint64_t kEightRowStride = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | kEightRowStride | (shared_address(tile) & 0x3FFFF) / 16;
}

// The move must stay within a row, or be a multiple of 1024 bytes.
__device__ __forceinline__ uint64_t moved_descriptor(uint64_t descriptor, uint32_t bytes) {
  return descriptor >> 32 << 32 | uint32_t(descriptor) + bytes / 16;
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler cannot see that wgmma is asynchronous. This stops it from moving work on an
// operand or an accumulator across a fence or a wait.
__device__ __forceinline__ void pin(uint32_t& operand) {
  asm volatile("" : "+r"(operand)::"memory");
}
__device__ __forceinline__ void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Inline assembly has to name every accumulator, so each N extends the lists of the one before.
// clang-format off
#define FP4_SLOTS_8 "%0, %1, %2, %3"
#define FP4_SLOTS_16 FP4_SLOTS_8 ", %4, %5, %6, %7"
#define FP4_SLOTS_24 FP4_SLOTS_16 ", %8, %9, %10, %11"
#define FP4_SLOTS_32 FP4_SLOTS_24 ", %12, %13, %14, %15"
#define FP4_SLOTS_40 FP4_SLOTS_32 ", %16, %17, %18, %19"
#define FP4_SLOTS_48 FP4_SLOTS_40 ", %20, %21, %22, %23"
#define FP4_SLOTS_56 FP4_SLOTS_48 ", %24, %25, %26, %27"
#define FP4_SLOTS_64 FP4_SLOTS_56 ", %28, %29, %30, %31"
#define FP4_SLOTS_72 FP4_SLOTS_64 ", %32, %33, %34, %35"
#define FP4_SLOTS_80 FP4_SLOTS_72 ", %36, %37, %38, %39"
#define FP4_SLOTS_88 FP4_SLOTS_80 ", %40, %41, %42, %43"
#define FP4_SLOTS_96 FP4_SLOTS_88 ", %44, %45, %46, %47"
#define FP4_SLOTS_104 FP4_SLOTS_96 ", %48, %49, %50, %51"
#define FP4_SLOTS_112 FP4_SLOTS_104 ", %52, %53, %54, %55"
#define FP4_SLOTS_120 FP4_SLOTS_112 ", %56, %57, %58, %59"
#define FP4_SLOTS_128 FP4_SLOTS_120 ", %60, %61, %62, %63"
#define FP4_SLOTS_136 FP4_SLOTS_128 ", %64, %65, %66, %67"
#define FP4_SLOTS_144 FP4_SLOTS_136 ", %68, %69, %70, %71"
#define FP4_SLOTS_152 FP4_SLOTS_144 ", %72, %73, %74, %75"
#define FP4_SLOTS_160 FP4_SLOTS_152 ", %76, %77, %78, %79"
#define FP4_SLOTS_168 FP4_SLOTS_160 ", %80, %81, %82, %83"
#define FP4_SLOTS_176 FP4_SLOTS_168 ", %84, %85, %86, %87"

#define FP4_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FP4_SUMS_8 FP4_FOUR(0)
#define FP4_SUMS_16 FP4_SUMS_8, FP4_FOUR(4)
#define FP4_SUMS_24 FP4_SUMS_16, FP4_FOUR(8)
#define FP4_SUMS_32 FP4_SUMS_24, FP4_FOUR(12)
#define FP4_SUMS_40 FP4_SUMS_32, FP4_FOUR(16)
#define FP4_SUMS_48 FP4_SUMS_40, FP4_FOUR(20)
#define FP4_SUMS_56 FP4_SUMS_48, FP4_FOUR(24)
#define FP4_SUMS_64 FP4_SUMS_56, FP4_FOUR(28)
#define FP4_SUMS_72 FP4_SUMS_64, FP4_FOUR(32)
#define FP4_SUMS_80 FP4_SUMS_72, FP4_FOUR(36)
#define FP4_SUMS_88 FP4_SUMS_80, FP4_FOUR(40)
#define FP4_SUMS_96 FP4_SUMS_88, FP4_FOUR(44)
#define FP4_SUMS_104 FP4_SUMS_96, FP4_FOUR(48)
#define FP4_SUMS_112 FP4_SUMS_104, FP4_FOUR(52)
#define FP4_SUMS_120 FP4_SUMS_112, FP4_FOUR(56)
#define FP4_SUMS_128 FP4_SUMS_120, FP4_FOUR(60)
#define FP4_SUMS_136 FP4_SUMS_128, FP4_FOUR(64)
#define FP4_SUMS_144 FP4_SUMS_136, FP4_FOUR(68)
#define FP4_SUMS_152 FP4_SUMS_144, FP4_FOUR(72)
#define FP4_SUMS_160 FP4_SUMS_152, FP4_FOUR(76)
#define FP4_SUMS_168 FP4_SUMS_160, FP4_FOUR(80)
#define FP4_SUMS_176 FP4_SUMS_168, FP4_FOUR(84)

#define FP4_WGMMA(N, TYPE, A_AND_B)                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " " \
               "{" FP4_SLOTS_##N "}, " A_AND_B ", 1, 1, 1, 0;"                     \
               : FP4_SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define FP4_WGMMA_CASE(N, A_AND_B)                                            \
  if constexpr (kN == N && kType == kFloat16) FP4_WGMMA(N, "f16", A_AND_B);   \
  if constexpr (kN == N && kType == kBFloat16) FP4_WGMMA(N, "bf16", A_AND_B);

// d[64 x kN] += a[64 x 16] b[16 x kN]
template <Fp4Type kType, int kN>
__device__ __forceinline__ void wgmma_m64k16(float* d, const uint32_t (&a)[4], uint64_t b) {
  static_assert(kN % 8 == 0 && kN >= 8 && kN <= 176);
  FP4_WGMMA_CASE(8, "{%4, %5, %6, %7}, %8")
  FP4_WGMMA_CASE(16, "{%8, %9, %10, %11}, %12")
  FP4_WGMMA_CASE(24, "{%12, %13, %14, %15}, %16")
  FP4_WGMMA_CASE(32, "{%16, %17, %18, %19}, %20")
  FP4_WGMMA_CASE(40, "{%20, %21, %22, %23}, %24")
  FP4_WGMMA_CASE(48, "{%24, %25, %26, %27}, %28")
  FP4_WGMMA_CASE(56, "{%28, %29, %30, %31}, %32")
  FP4_WGMMA_CASE(64, "{%32, %33, %34, %35}, %36")
  FP4_WGMMA_CASE(72, "{%36, %37, %38, %39}, %40")
  FP4_WGMMA_CASE(80, "{%40, %41, %42, %43}, %44")
  FP4_WGMMA_CASE(88, "{%44, %45, %46, %47}, %48")
  FP4_WGMMA_CASE(96, "{%48, %49, %50, %51}, %52")
  FP4_WGMMA_CASE(104, "{%52, %53, %54, %55}, %56")
  FP4_WGMMA_CASE(112, "{%56, %57, %58, %59}, %60")
  FP4_WGMMA_CASE(120, "{%60, %61, %62, %63}, %64")
  FP4_WGMMA_CASE(128, "{%64, %65, %66, %67}, %68")
  FP4_WGMMA_CASE(136, "{%68, %69, %70, %71}, %72")
  FP4_WGMMA_CASE(144, "{%72, %73, %74, %75}, %76")
  FP4_WGMMA_CASE(152, "{%76, %77, %78, %79}, %80")
  FP4_WGMMA_CASE(160, "{%80, %81, %82, %83}, %84")
  FP4_WGMMA_CASE(168, "{%84, %85, %86, %87}, %88")
  FP4_WGMMA_CASE(176, "{%88, %89, %90, %91}, %92")
}
// clang-format on

}  // namespace fp4::ptx
