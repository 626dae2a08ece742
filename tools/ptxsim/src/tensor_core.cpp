// This file decodes tcgen05.cp, mma and commit. Each is checked when it is issued, and does its
// work later, in its thread's issue order.
#include <cstring>

#include "descriptors.h"
#include "mbarrier.h"
#include "tmem.h"

namespace ptxsim {
namespace {

constexpr uint32_t kM = InstructionDescriptor::kRowsPerCta, kLargestN = 256, kK = 64;
constexpr uint32_t kRowChunks = kK / 2 / kChunkBytes;  // A byte holds two values.
constexpr uint32_t kScaleDepth = 16;

// Refers to a matrix in the shared memory of one CTA.
struct Matrix {
  const uint8_t* memory;
  MatrixDescriptor layout;
  uint32_t rows;

  const uint8_t* chunk(uint32_t row, uint32_t index) const {
    return memory + layout.offset(row, index);
  }
};

// Represents one cp or mma as it is issued. In a pair, the leader issues it for both CTAs.
class Operation {
 public:
  Operation(Thread& issuer, int group_size)
      : ctas(cta_group(issuer, group_size)),
        issuer_(issuer),
        epoch_(issuer.cluster.advance(issuer.tensor_core)) {
    if (ctas[0] != &issuer.cta) fail(kIllegalInstruction, "only the leader of a pair may issue");
    for (Cta* cta : ctas) cta->track_until_exit(access(Use::kWrite));
  }

  Matrix read_matrix(Cta& cta, Slot descriptor, uint32_t rows, uint32_t chunks) const {
    const auto layout =
        MatrixDescriptor::checked(issuer_[descriptor], chunks, MatrixDescriptor::kTcgen05);
    for (uint32_t row = 0; row < rows; ++row) {
      for (uint32_t chunk = 0; chunk < chunks; ++chunk) {
        touch({cta, layout.offset(row, chunk)}, kChunkBytes, access(Use::kRead), issuer_.clock);
      }
    }
    return {cta.shared.bytes.data(), layout, rows};
  }

  TmemView columns(Cta& cta, const Address& operand, uint32_t count, Use use) const {
    return touch(cta, tmem_address(issuer_, operand), TensorMemory::kLanes, count, access(use),
                 issuer_);
  }

  // Each column has the scales of 32 rows.
  TmemView read_scales(Cta& cta, const Address& operand, uint32_t rows) const {
    if (tmem_address(issuer_, operand).column % 2) {
      fail(kIllegalDescriptor, "scales start at an odd column");
    }
    return columns(cta, operand, round_up(rows, kWarpSize) / kWarpSize, Use::kRead);
  }

  void later(std::function<void()> work) const {
    issuer_.cluster.later(access(Use::kWrite), std::move(work));
  }

  const std::vector<Cta*> ctas;

 private:
  Access access(Use use) const { return {issuer_.site(), epoch_, Unit::kTensorCore, use}; }

  Thread& issuer_;
  const Epoch epoch_;
};

// 32 rows of 16 bytes go to four columns, and are repeated in each quarter of the lanes.
Action copy(Statement& s) {
  s.require({"32x128b", "warpx4"});
  const int group_size = s.cta_group();
  const Address to = s.address();
  const Slot descriptor = s.value();
  return [=](Thread& t) {
    const Operation operation(t, group_size);
    for (Cta* cta : operation.ctas) {
      const Matrix source = operation.read_matrix(*cta, descriptor, kWarpSize, 1);
      const TmemView target = operation.columns(*cta, to, kChunkBytes / 4, Use::kWrite);
      operation.later([=] {
        for (uint32_t lane = 0; lane < TensorMemory::kLanes; ++lane) {
          std::memcpy(target.lane(lane), source.chunk(lane % kWarpSize, 0), kChunkBytes);
        }
      });
    }
  };
}

using Row = std::array<float, kK>;

// Even k is in the low nibble. Row r's scales are the bytes of lane r % 32, column r / 32.
// A value times its scale is exact in fp32, and so is the product of two such.
Row scaled_row(const Matrix& matrix, uint32_t row, TmemView scales, uint32_t scale_row) {
  static const auto kScaled = [] {
    std::array<std::array<float, 16>, 256> table;
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code)
        table[scale][code] = from_ue4m3(scale) * from_e2m1(code);
    }
    return table;
  }();
  uint8_t codes[kK / 2];
  for (uint32_t i = 0; i < kRowChunks; ++i) {
    std::memcpy(codes + i * kChunkBytes, matrix.chunk(row, i), kChunkBytes);
  }
  const uint32_t scale_bytes = scales.lane(scale_row % kWarpSize)[scale_row / kWarpSize];
  Row values;
  for (uint32_t k = 0; k < kK; k += 2) {
    const auto& scaled = kScaled[uint8_t(scale_bytes >> k / kScaleDepth * 8)];
    values[k] = scaled[codes[k / 2] & 15];
    values[k + 1] = scaled[codes[k / 2] >> 4];
  }
  return values;
}

// A strip has as many neighbouring accumulators as fit in vector registers. Left to itself, the
// compiler would vectorise along k, at a fifth of the speed.
typedef float Quad __attribute__((vector_size(16)));
constexpr uint32_t kStripWidth = 32;
using Strip = std::array<Quad, kStripWidth / 4>;

Strip dot(const Row& row, const Strip (&columns)[kK]) {
  Strip sums{};
  for (uint32_t k = 0; k < kK; ++k) {
    for (size_t j = 0; j < sums.size(); ++j) sums[j] += row[k] * columns[k][j];
  }
  return sums;
}

// Computes one CTA's part of an MMA, which is its own 128 rows of A times all of B.
struct Product {
  Matrix a;
  std::vector<Matrix> b;  // In a pair, each CTA holds half of the rows.
  TmemView a_scales, b_scales, d;
  uint32_t n;
  bool accumulate;

  void operator()() const {
    Strip strips[kLargestN / kStripWidth][kK];  // This is B, with n innermost.
    for (uint32_t j = 0; j < round_up(n, kStripWidth); ++j) {
      const Row row = j < n ? scaled_row(b[j / b[0].rows], j % b[0].rows, b_scales, j) : Row{};
      for (uint32_t k = 0; k < kK; ++k) {
        strips[j / kStripWidth][k][j % kStripWidth / 4][j % 4] = row[k];
      }
    }
    for (uint32_t i = 0; i < kM; ++i) {
      const Row row = scaled_row(a, i, a_scales, i);
      for (uint32_t first = 0; first < n; first += kStripWidth) {
        const size_t bytes = std::min(kStripWidth, n - first) * sizeof(float);
        Strip sums = dot(row, strips[first / kStripWidth]), before{};
        if (accumulate) std::memcpy(&before, d.lane(i) + first, bytes);
        for (size_t j = 0; j < sums.size(); ++j) sums[j] += before[j];
        std::memcpy(d.lane(i) + first, &sums, bytes);
      }
    }
  }
};

Action multiply(Statement& s) {
  s.require({"kind::mxf4nvf4", "block_scale"});
  s.require_any({"block16", "scale_vec::4X"});
  const int group_size = s.cta_group();
  const Address d = s.address();
  const Slot a = s.value(), b = s.value(), descriptor = s.value();
  const Address a_scales = s.address(), b_scales = s.address();
  const Slot accumulate = s.value();
  return [=](Thread& t) {
    const uint32_t n = InstructionDescriptor::checked(t.u32(descriptor), group_size).n();
    const Operation operation(t, group_size);
    std::vector<Matrix> b_parts;
    for (Cta* cta : operation.ctas) {
      b_parts.push_back(operation.read_matrix(*cta, b, n / group_size, kRowChunks));
    }
    for (Cta* cta : operation.ctas) {
      operation.later(Product{.a = operation.read_matrix(*cta, a, kM, kRowChunks),
                              .b = b_parts,
                              .a_scales = operation.read_scales(*cta, a_scales, kM),
                              .b_scales = operation.read_scales(*cta, b_scales, n),
                              .d = operation.columns(*cta, d, n, Use::kWrite),
                              .n = n,
                              .accumulate = bool(t[accumulate] & 1)});
    }
  };
}

Action commit(Statement& s) {
  s.require({"mbarrier::arrive::one", "b64"});
  s.cta_group();
  const Space space = s.space();
  const bool multicast = s.accept("multicast::cluster");
  const Address mbarrier = s.address();
  const Slot mask = multicast ? s.value() : 0;
  return [=](Thread& t) {
    const SharedAddress at = locate(t, resolve(t, space, mbarrier));
    const Access signal{t.site(), t.cluster.advance(t.tensor_core), Unit::kTensorCore};
    for (Cta* cta : multicast_targets(t.cluster, multicast ? t[mask] : 1 << at.cta.rank)) {
      signal_later(t, {*cta, at.offset}, signal, 1, 0);
    }
  };
}

}  // namespace

std::vector<Decoder> tensor_core_decoders() {
  return {{"tcgen05.cp", copy}, {"tcgen05.mma", multiply}, {"tcgen05.commit", commit}};
}

}  // namespace ptxsim
