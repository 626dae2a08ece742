// This is the C interface of a batch whose tokens stay where their owners put them. _native/abi.py
// mirrors it field by field.
#pragma once

#include "common/params.cuh"
#include "moe/moe_api.h"

// Once a source's results are complete, `value` is stored at `near_answer`, unless that is null,
// and at `answer`. Then 1 is stored at `wake`.
struct Fp4Signal {
  uint64_t* answer;  // Nothing is stored if this is null.
  uint64_t value;
  uint32_t* wake;
  uint64_t* near_answer;
};

// Describes one request's tokens. Its memory may be pinned host memory, or another GPU's.
struct Fp4Source {
  const uint8_t *x, *x_scales;
  const int32_t* ids;  // An id that the layer does not hold is another shard's, and adds nothing.
  const float* weights;
  uint8_t* out;
  Fp4Signal signal;
  int32_t first_token, tokens;  // in the batch
  float x_global_scale;
  Fp4Pipeline pipeline;  // Only a batch that has a pipeline reads this far.
};

// The layer adds to these counters while it runs.
struct Fp4Tally {
  uint64_t clipped[2], began;
};

struct Fp4Report {
  uint64_t nanoseconds;  // The host clears it. It is set last, and never to 0.
  uint64_t clipped[2];
  int32_t has_stalled;                   // The pipeline has, so nobody was signalled.
  int32_t routed_tokens, rows, experts;  // These count what is not padding, and not idle.
  int32_t expert_tokens[fp4::kMaxGroups];
};

struct Fp4InPlace {
  // These two are in pinned host memory.
  const Fp4Source* sources;
  Fp4Report* report;
  // These are workspace that fp4_collect fills, for the layer and for fp4_announce.
  int32_t* ids;              // [tokens, top_k]
  float* weights;            // [tokens, top_k]
  float* token_scales;       // [tokens], or null unless x is packed
  Fp4TokenRows* token_rows;  // [tokens]
  Fp4Signal* signals;        // [num_sources]
  Fp4Tally* tally;
  Fp4Pipeline* pipeline;  // It is null, unless the batch is one pipelined source.
  int32_t num_sources, tokens, top_k, first_expert, experts;
  int32_t x_bytes, scale_bytes, out_bytes;  // of one token
};

#pragma GCC visibility push(default)
extern "C" {
const char* fp4_collect(const Fp4InPlace* batch, int32_t device, void* stream);
const char* fp4_announce(const Fp4InPlace* batch, int32_t device, void* stream);
}
#pragma GCC visibility pop
