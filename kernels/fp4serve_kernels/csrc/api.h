// This is the libraries' C interface. _native/abi.py mirrors these structs field by field. A
// function that can fail returns null on success. Otherwise it returns an error message, which
// stays valid until the thread's next call.
#pragma once

#include <stdint.h>

enum Fp4Type : int32_t { kFloat16, kBFloat16, kFloat32, kFloat4 };
enum Fp4Layout : int32_t { kBlocked, kFragments };  // See common/weights.cuh.

// Describes one compiled instance of a GEMM kernel.
struct Fp4KernelInfo {
  const char* backend;
  Fp4Layout layout;
  // The tensor cores multiply this type. A kFloat4 kernel takes only packed activations.
  Fp4Type operand_type;
  int32_t tile_rows;  // A tile has at most this many activation rows.
  int32_t tile_columns;
  int32_t tile_ctas;  // This is 2 if a pair of CTAs shares each tile, and otherwise 1.
  // The device runs this many CTAs at once, counting a pair as one. It is 0 if the kernel cannot
  // run on the device.
  int32_t max_resident_ctas;
  bool fuses_swiglu;  // The kernel takes problems that set `fuse_swiglu`.
};

// Describes a weight set in device memory.
struct Fp4Weights {
  uint8_t* codes;
  uint8_t* scales;  // kFragments does not use this, and keeps its scales among the codes.
  // [experts, 2]. The first applies before column `split`, and the second from it on. Null means 1.
  const float* global_scales;
  const float* bias;             // [experts, n], or null
  int32_t experts, n, k, split;  // The split is n, or a multiple of 16.
  Fp4Layout layout;
};

// The activation is g * sigmoid(alpha * g) * (u + offset). The gate g is clamped to at most
// `limit`, and the up projection u to [-limit, limit].
struct Fp4Swiglu {
  float limit, alpha, offset;
};

// A problem is one activation tensor, whose consecutive groups of rows are multiplied by
// consecutive experts.
struct Fp4Problem {
  const void* descriptor;   // This is the weights' descriptor, from fp4_write_descriptors.
  const void* a;            // [rows, k] of the operand type, or [rows, k / 2] packed codes
  const uint8_t* a_scales;  // [rows, k / 16] if `a` is packed, else null
  // [rows], or null. A layer stores a global scale times a router weight, which may not fit a
  // float.
  const double* row_scales;
  void* out;  // [rows, n]
  float a_global_scale;
  int32_t rows, n, k, first_expert, groups;
  Fp4Type out_type;
  // a_scales is in the 128x4 layout. That needs one group, and k in whole chunks.
  bool a_scales_blocked;
  // The epilogue needs only one scale for each group, and the output is 16-bit, with rows that are
  // a multiple of 16 bytes.
  bool simple_epilogue;
  bool skips_uncovered;  // Nothing reads the rows past the last group, so they are not zeroed.
  // The weights are gate and up, and `out` receives their SwiGLU as [rows, n / 2] of the operand
  // type. This needs skips_uncovered, and a kernel that reports fuses_swiglu.
  bool fuse_swiglu;
  Fp4Swiglu swiglu;
  // In the kFragments layout the codes lie this many bytes after `descriptor`, so a kernel can
  // fetch them without first reading the descriptor.
  int64_t codes_offset;
};

struct Fp4Call {
  const Fp4Problem* problems;
  // Exactly one of these two is set. host_sizes has every problem's group sizes, already checked.
  // device_sizes has those of a single problem, unchecked.
  const int32_t* host_sizes;
  const int32_t* device_sizes;
  void* scratch;  // This is fp4_scratch_bytes of device memory, aligned to 128 bytes.
  void* stream;
  void *start_event, *end_event;  // Unless null, these are recorded around the call's kernels.
  int32_t num_problems, kernel, max_resident_ctas, device;
};

// Holds everything that differs between two calls of the same single problem, if it has no row
// scales. Group sizes that are not on the device follow this struct in memory.
struct Fp4Operands {
  const void *descriptor, *a;
  const uint8_t* a_scales;
  void* out;
  const int32_t* device_sizes;
  void *scratch, *stream;
  float a_global_scale;
  int32_t device;
};

#pragma GCC visibility push(default)
extern "C" {

int32_t fp4_kernel_count();

// Loads one kernel onto a device. Even if that fails, every field but max_resident_ctas is filled
// in.
const char* fp4_load_kernel(int32_t number, int32_t device, Fp4KernelInfo* info);

int64_t fp4_scratch_bytes(const Fp4Call* call);
const char* fp4_gemm(const Fp4Call* call);
const char* fp4_gemm_with(const Fp4Call* base, const Fp4Operands* operands);

// The CUTLASS library lacks the functions below. It reads the weights that they prepare.

// Writes `count` experts, given as row-major codes and scales, in the kFragments layout.
const char* fp4_repack_weights(const Fp4Weights* weights, const uint8_t* codes,
                               const uint8_t* scales, int32_t first_expert, int32_t count,
                               int32_t device, void* stream);

// Writes each weight set's tensor maps and addresses to the next 384 bytes of device memory.
const char* fp4_write_descriptors(const Fp4Weights* weights, int32_t count, void* descriptors,
                                  int32_t device, void* stream);
}
#pragma GCC visibility pop
