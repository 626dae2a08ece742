// These structs give the bit fields of the tensor cores' descriptors, lowest first, and check that
// their values are legal for NVFP4.
#pragma once

#include <bit>

#include "spaces.h"

namespace ptxsim {

// Locates a K-major matrix in shared memory. Addresses and distances are in 16-byte chunks.
struct MatrixDescriptor {
  static constexpr uint32_t kGroupRows = 8;
  enum Version { kWgmma, kTcgen05 };

  uint64_t start : 14, reserved_14 : 2;
  // This is the distance along a row. Only an unswizzled matrix uses it.
  uint64_t chunk_distance : 14, reserved_30 : 2;
  uint64_t group_distance : 14;  // This is the distance between groups of 8 rows.
  uint64_t version : 3, base_offset : 3, chunk_distance_mode : 1, reserved_53 : 8;
  uint64_t swizzle_mode : 3;

  // Decodes the descriptor of a matrix whose rows have `chunks` chunks.
  static MatrixDescriptor checked(uint64_t bits, uint32_t chunks, Version wanted) {
    const auto matrix = std::bit_cast<MatrixDescriptor>(bits);
    if (const char* rule = matrix.broken_rule(chunks, wanted)) {
      fail(kIllegalDescriptor, "in the matrix descriptor %#018lx, %s", bits, rule);
    }
    return matrix;
  }

  // Modes 2, 4 and 6 swizzle within 128, 64 and 32 bytes.
  uint32_t span() const { return swizzle_mode ? 256 >> swizzle_mode / 2 : kChunkBytes; }

  uint32_t offset(uint32_t row, uint32_t chunk) const {
    const uint32_t chunks =
        start + row / kGroupRows * group_distance + chunk * (swizzle_mode ? 1 : chunk_distance);
    return swizzle(chunks * kChunkBytes + row % kGroupRows * span(), span());
  }

  const char* broken_rule(uint32_t chunks, Version wanted) const {
    if (reserved_14 || reserved_30 || reserved_53) return "a reserved bit is set";
    if (version != wanted) return "the version is not this instruction's";
    if (base_offset || chunk_distance_mode) return "an offset mode that is not modelled is set";
    if (swizzle_mode % 2) return "the swizzle mode is not 0, 2, 4 or 6";
    const uint32_t period = swizzle_period(span());
    if (swizzle_mode && (start * kChunkBytes % period + chunks * kChunkBytes > span() ||
                         group_distance * kChunkBytes % period)) {
      return "a group of 8 rows does not start where the swizzle pattern does";
    }
    return nullptr;
  }
};

struct InstructionDescriptor {
  static constexpr uint32_t kE2m1 = 1, kRowsPerCta = 128;

  uint32_t sparsity : 3, reserved_3 : 1, b_scale_byte : 2, reserved_6 : 1;
  uint32_t a_type : 3, b_type : 2, reserved_12 : 1;
  uint32_t negate : 2, transpose : 2;
  uint32_t n_eighths : 6, e8m0_scales : 1, reserved_24 : 3, m_ctas : 2;
  uint32_t a_scale_byte : 2, k_is_96 : 1;

  static InstructionDescriptor checked(uint32_t bits, uint32_t ctas) {
    const auto instruction = std::bit_cast<InstructionDescriptor>(bits);
    if (const char* rule = instruction.broken_rule(ctas)) {
      fail(kIllegalDescriptor, "in the instruction descriptor %#010x, %s", bits, rule);
    }
    return instruction;
  }

  uint32_t n() const { return 8 * n_eighths; }

  const char* broken_rule(uint32_t ctas) const {
    if (reserved_3 || reserved_6 || reserved_12 || reserved_24) return "a reserved bit is set";
    if (a_type != kE2m1 || b_type != kE2m1) return "an operand's type is not e2m1";
    if (transpose) return "an operand is not K-major";
    if (a_scale_byte || b_scale_byte) return "a scale selector is not 0, though all bytes are used";
    if (sparsity || negate || e8m0_scales || k_is_96) return "a mode that is not modelled is set";
    if (m_ctas != ctas) return "M is not 128 for each CTA";
    if (n() == 0 || n() > 256 || n_eighths % ctas) return "N is not 8 to 256, or 16s for a pair";
    return nullptr;
  }
};

}  // namespace ptxsim
