// The libraries' C interface. _native/abi.py mirrors these structs field by field.
// A function that can fail returns null, or a message that lasts until the thread's next call.
#pragma once

#include <stdint.h>

enum Fp4Type : int32_t { kFloat16, kBFloat16, kFloat32, kFloat4 };
enum Fp4Layout : int32_t { kBlocked, kFragments };  // described in weights.cuh

// One compiled instance of a GEMM kernel.
struct Fp4Variant {
  const char* backend;
  Fp4Layout layout;
  Fp4Type operand_type;  // what the tensor cores multiply. kFloat4 takes only packed activations
  int32_t tile_rows;     // at most this many activation rows in a tile
  int32_t tile_columns;
  int32_t tile_ctas;  // 2 if a pair of CTAs shares each tile, else 1
  int32_t workers;    // how many tiles the device works on at once; 0 if it cannot run there
  bool gates;         // it takes problems that are `gated`
};

// A weight set in device memory.
struct Fp4Weights {
  uint8_t* codes;
  uint8_t* scales;             // unused by kFragments, which keeps them among the codes
  const float* global_scales;  // [experts, 2]: before column `split`, and from it on; null for 1
  const float* bias;           // [experts, n], or null
  int32_t experts, n, k, split;
  Fp4Layout layout;
};

// g * sigmoid(alpha * g) * (u + offset), where g is the gate's sum, at most `limit`, and u is up's,
// within `limit` of 0.
struct Fp4Swiglu {
  float limit, alpha, offset;
};

// One activation tensor, whose consecutive groups of rows meet consecutive experts.
struct Fp4Problem {
  const void* descriptor;   // of the weights, written by fp4_describe
  const void* a;            // [rows, k] of the operand type, or [rows, k / 2] packed codes
  const uint8_t* a_scales;  // [rows, k / 16] if `a` is packed, else null
  const float* row_scales;  // [rows], or null
  void* out;                // [rows, n]
  float a_global_scale;
  int32_t rows, n, k, first_expert, groups;
  Fp4Type out_type;
  bool a_scales_blocked;  // they are in the 128x4 layout. Needs one group, and k in whole chunks
  bool plain;  // one scale a group finishes it, and its results are 16-bit rows of whole 16 bytes
  bool skips_uncovered;  // rows beyond the last group are not zeroed, because nothing reads them
  // The weights are gate and up, and `out` takes their SwiGLU: [rows, n / 2] of the operand type.
  // Only for variants that say they can, and with skips_uncovered.
  bool gated;
  Fp4Swiglu swiglu;
  // Of kFragments: from `descriptor` to the codes, which a kernel can then fetch without reading
  // it.
  int64_t codes_offset;
};

struct Fp4Call {
  const Fp4Problem* problems;
  const int32_t* host_sizes;    // every problem's group sizes, already checked; or
  const int32_t* device_sizes;  // those of a lone problem, unchecked
  void* scratch;                // fp4_scratch_bytes of device memory, aligned to 128
  void* stream;
  void *start_event, *end_event;  // recorded around the call's kernels, unless null
  int32_t num_problems, variant, workers, device;
};

// All that differs between two calls of the same lone problem with no row scales. If its group
// sizes are not on the device, they follow this.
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

int32_t fp4_variant_count();

// Loads one variant onto a device. Even if that fails, all but `workers` is filled in.
const char* fp4_open(int32_t number, int32_t device, Fp4Variant* variant);

int64_t fp4_scratch_bytes(const Fp4Call* call);
const char* fp4_gemm(const Fp4Call* call);
const char* fp4_gemm_with(const Fp4Call* blank, const Fp4Operands* operands);

// The rest are not in the CUTLASS library, which reads the weights that these make resident.

// Writes `count` experts, given as row-major codes and scales, in the kFragments layout.
const char* fp4_pack(const Fp4Weights* weights, const uint8_t* codes, const uint8_t* scales,
                     int32_t first_expert, int32_t count, int32_t device, void* stream);

// Writes each weight set's tensor maps and addresses to the next 384 bytes of device memory.
const char* fp4_describe(const Fp4Weights* weights, int32_t count, void* descriptors,
                         int32_t device, void* stream);
}
#pragma GCC visibility pop
