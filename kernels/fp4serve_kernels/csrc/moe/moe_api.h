// This is the C interface of a whole MoE layer. _native/abi.py mirrors it field by field.
#pragma once

#include "api.h"

enum Fp4Activation : int32_t { kSwiglu, kSwigluOai, kGeglu, kGegluTanh, kRelu2 };

// Says what the router weights multiply. It is x before quantisation (only if top_k is 1), the
// output of gate and up through its row scales, or the experts' outputs.
enum Fp4RouterWeightMode : int32_t { kWeightInput, kWeightGateUp, kWeightOutput };

struct Fp4Gemm {
  const char* (*run)(const Fp4Call*);  // This is fp4_gemm of the library that has the kernel.
  const Fp4Call* call;
};

struct Fp4TokenRows {
  const uint8_t *x, *x_scales;
  uint8_t* out;
};

// Describes a request whose x and results cross host memory while the layer reads and writes them.
// common/stripes.cuh has the method. Packed x and float32 results cross whole.
struct Fp4Pipeline {
  const unsigned long long* request_progress;  // It is null if all of x is there already.
  unsigned long long* reply_progress;
  uint32_t* wake;  // 1 is stored here when the results start.
  uint64_t sequence;
  int32_t lane, tokens;
  int32_t has_stalled;  // The kernels set this if x did not arrive in time. The results are void.
};

// Each entry of `ids` is a slot, and each slot that names an expert becomes a row of both GEMMs.
//
// Each GEMM is a single problem with a row for every slot, and the two share their group sizes on
// the device. Those sizes, the activations and any row scales are workspace that this call fills.
// FP4 activations are written packed if the GEMM has a_scales, and otherwise as bfloat16. The first
// GEMM writes float32, unless it fuses SwiGLU and writes the second's activations itself.
struct Fp4Moe {
  Fp4Gemm gate_up, down;
  const void* x;                   // [tokens, hidden] of value_type, or packed codes
  const uint8_t* x_scales;         // [tokens, hidden / 16] if x is packed, else null
  const float* x_global_scale;     // x is, or will be, quantised with this. It may be null.
  const float* down_input_scales;  // [experts], if the layer quantises
  const void* ids;                 // [tokens, top_k], unchecked
  const void* weights;             // [tokens, top_k]
  void* out;                       // [tokens, hidden]
  // [tokens], or null. It gives each token's own place, and x_scales then only says if x is packed.
  const Fp4TokenRows* token_rows;
  Fp4Pipeline* pipeline;  // Unless it is null, token_rows describes this one request.
  int32_t* slot_rows;     // This workspace receives each slot's row, then the number of rows.
  // [2], or null. The call adds the number of clipped blocks in each GEMM's input.
  unsigned long long* clipped;
  void *start_event, *end_event;  // Unless null, these are recorded around the call's kernels.
  int32_t tokens, top_k, first_expert;
  Fp4Activation activation;
  Fp4RouterWeightMode router_weight_mode;
  Fp4Type weights_type, value_type, out_type;
  Fp4Swiglu swiglu;
  bool wide_ids;         // The ids are int64 rather than int32.
  bool scale_per_token;  // x is packed, and x_global_scale is [tokens].
};

#pragma GCC visibility push(default)
extern "C" const char* fp4_moe(const Fp4Moe* call);
#pragma GCC visibility pop
