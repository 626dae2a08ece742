// The CTAs of a launch communicate through this workspace. It holds the counter from which they
// claim tiles, and the partial accumulators of the tiles that stream-K splits.
//
// The workspace is not zeroed, since that would cost a launch. A flag is set only while it equals a
// random 64-bit nonce, and its last reader resets it.
//
// A CTA waits only for a CTA that started before it, and that does not have to wait first. A launch
// therefore cannot deadlock when other work keeps some of its CTAs off the GPU.
#pragma once

#include "common/accumulators.cuh"
#include "ptx/grid.cuh"

namespace fp4::sm90 {

class Flag {
 public:
  __device__ __forceinline__ void set(uint64_t nonce) { ptx::store_release(&word_, nonce); }

  __device__ __forceinline__ void wait(uint64_t nonce) const {
    while (ptx::load_acquire(&word_) != nonce) continue;
  }

  __device__ __forceinline__ void reset() { word_ = 0; }

 private:
  uint64_t word_;
};

// Hands out work indices, starting at the number of CTAs. Each CTA's first index is its blockIdx.
struct alignas(128) TileCounter {
  Flag initialized;
  int next;
};

struct Workspace {
  static constexpr int kPartialHeaderBytes = 128;

  // The counter is followed by one partial accumulator for each warp of each stream-K range.
  TileCounter* counter;
  uint64_t nonce;
  int partial_bytes;

  __host__ __device__ static int partial_size(int fragments, int rows) {
    return kPartialHeaderBytes + fragments * kFragmentRows * rows * sizeof(float);
  }

  // One thread calls each of these two.
  __device__ __forceinline__ void init_counter() const {
    counter->next = gridDim.x;
    counter->initialized.set(nonce);
  }

  __device__ __forceinline__ int claim(bool first, int last) const {
    if (first) counter->initialized.wait(nonce);
    const int index = atomicAdd(&counter->next, 1);
    if (index == last) counter->initialized.reset();
    return index;
  }

  // A whole warp calls each of these two.
  template <int kFragments, int kTokens>
  __device__ __forceinline__ void store_partial(int partial,
                                                const Accumulators<kFragments, kTokens>& acc,
                                                int rows) const {
    for_each_float4<kFragments, kTokens>(partial, rows, [&](float4* at, int fragment, int i) {
      const float* const four = &acc.values[fragment][i];
      __stcg(at, {four[0], four[1], four[2], four[3]});
    });
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) flag(partial).set(nonce);
  }

  template <int kFragments, int kTokens>
  __device__ __forceinline__ void load_partial(int partial, Accumulators<kFragments, kTokens>& acc,
                                               int rows) const {
    flag(partial).wait(nonce);
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) flag(partial).reset();
    for_each_float4<kFragments, kTokens>(partial, rows, [&](const float4* at, int fragment, int i) {
      const float4 loaded = __ldcg(at);
      float* const four = &acc.values[fragment][i];
      four[0] = loaded.x;
      four[1] = loaded.y;
      four[2] = loaded.z;
      four[3] = loaded.w;
    });
  }

 private:
  __device__ __forceinline__ char* start_of(int partial) const {
    return reinterpret_cast<char*>(counter + 1) + partial * partial_bytes;
  }

  __device__ __forceinline__ Flag& flag(int partial) const {
    return *reinterpret_cast<Flag*>(start_of(partial));
  }

  // A lane has four accumulators of each fragment for every eight rows.
  template <int kFragments, int kTokens, class Visit>
  __device__ __forceinline__ void for_each_float4(int partial, int rows, Visit visit) const {
    float4* const lane_start = reinterpret_cast<float4*>(start_of(partial) + kPartialHeaderBytes) +
                               threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kTokens / 8 * kFragments; ++i) {
      if (i / kFragments * 8 < rows)
        visit(lane_start + i * kWarpSize, i % kFragments, i / kFragments * 4);
    }
  }
};

}  // namespace fp4::sm90
