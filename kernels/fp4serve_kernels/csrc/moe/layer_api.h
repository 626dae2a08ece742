// The C interface of a whole MoE layer. _native/abi.py mirrors it field by field.
#pragma once

#include "api.h"

enum Fp4Activation : int32_t { kSwiglu, kSwigluOai, kGeglu, kGegluTanh, kRelu2 };

// What router weights multiply: x before it is quantised, if top_k is 1; the sums of gate and up,
// through their row scales; or the experts' results.
enum Fp4Weighing : int32_t { kWeighX, kWeighSums, kWeighResults };

struct Fp4Gemm {
  const char* (*run)(const Fp4Call*);  // the fp4_gemm of whichever library has its kernel
  const Fp4Call* call;
};

// Each entry of `ids` is a slot, and each slot that names an expert becomes a row of both GEMMs.
//
// The GEMMs are lone problems with a row for every slot, and they share their sizes on the device.
// Those sizes, their activations, and their row scales if they have any, are workspace that this
// call fills. FP4 is given packed to a GEMM with room for block scales, and to any other as
// bfloat16. The first one's output is float32; or it is gated, and writes the second's activations.
struct Fp4Moe {
  Fp4Gemm gate_up, down;
  const void* x;                   // [tokens, hidden] of value_type, or packed codes
  const uint8_t* x_scales;         // [tokens, hidden / 16] if x is packed, else null
  const float* x_global_scale;     // that x is packed with, or is to be; or null
  const float* down_input_scales;  // [experts], if the layer quantises
  const void* ids;                 // [tokens, top_k], unchecked
  const void* weights;             // [tokens, top_k]
  void* out;                       // [tokens, hidden]
  int32_t* slot_rows;              // workspace: each slot's row, and then the number of rows
  unsigned long long* clipped;     // [2]: gains the clipped blocks of each GEMM's input; or null
  void *start_event, *end_event;   // recorded around the call's kernels, unless null
  int32_t tokens, top_k, first_expert;
  Fp4Activation activation;
  Fp4Weighing weighing;
  Fp4Type weights_type, value_type, out_type;
  Fp4Swiglu swiglu;
  bool wide_ids;         // int64 rather than int32
  bool scale_per_token;  // x is packed, and x_global_scale is [tokens]
};

#pragma GCC visibility push(default)
extern "C" const char* fp4_moe(const Fp4Moe* call);
#pragma GCC visibility pop
