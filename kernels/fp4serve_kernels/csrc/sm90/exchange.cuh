// What a launch's workers tell each other through scratch memory: who takes the next tile, and the
// sums of tiles that are cut.
//
// Nothing clears that memory first, which would cost a launch. A flag counts as raised only while
// it holds a random password of 64 bits, and its last reader lowers it again.
//
// A worker waits only for one that started before it, and that has nothing to wait for first. So a
// launch cannot deadlock when other work keeps some of its CTAs off the GPU.
#pragma once

#include "accumulators.cuh"
#include "ptx/grid.cuh"

namespace fp4::sm90 {

class Flag {
 public:
  __device__ __forceinline__ void raise(uint64_t password) { ptx::store_release(&word_, password); }

  __device__ __forceinline__ void await(uint64_t password) const {
    while (ptx::load_acquire(&word_) != password) continue;
  }

  __device__ __forceinline__ void lower() { word_ = 0; }

 private:
  uint64_t word_;
};

// Hands out numbers from the count of workers on; each worker's first is its own index.
struct alignas(128) Tickets {
  Flag open;
  int next;
};

struct Exchange {
  static constexpr int kBatonHeaderBytes = 128;

  Tickets* tickets;  // followed by a baton for each warp of each share
  uint64_t password;
  int baton_bytes;

  __host__ __device__ static int baton_size(int fragments, int rows) {
    return kBatonHeaderBytes + fragments * kFragmentRows * rows * sizeof(float);
  }

  // The rest of the tickets are each run by one thread.
  __device__ __forceinline__ void open_tickets() const {
    tickets->next = gridDim.x;
    tickets->open.raise(password);
  }

  __device__ __forceinline__ int take_ticket(bool first, int last) const {
    if (first) tickets->open.await(password);
    const int ticket = atomicAdd(&tickets->next, 1);
    if (ticket == last) tickets->open.lower();
    return ticket;
  }

  // These two are run by a warp.
  template <int kFragments, int kTokens>
  __device__ __forceinline__ void give(int baton, const Accumulators<kFragments, kTokens>& sums,
                                       int rows) const {
    for_each_four<kFragments, kTokens>(baton, rows, [&](float4* at, int fragment, int i) {
      const float* const four = &sums.sums[fragment][i];
      __stcg(at, {four[0], four[1], four[2], four[3]});
    });
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) flag(baton).raise(password);
  }

  template <int kFragments, int kTokens>
  __device__ __forceinline__ void take(int baton, Accumulators<kFragments, kTokens>& sums,
                                       int rows) const {
    flag(baton).await(password);
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) flag(baton).lower();
    for_each_four<kFragments, kTokens>(baton, rows, [&](const float4* at, int fragment, int i) {
      const float4 given = __ldcg(at);
      float* const four = &sums.sums[fragment][i];
      four[0] = given.x, four[1] = given.y, four[2] = given.z, four[3] = given.w;
    });
  }

 private:
  __device__ __forceinline__ char* start_of(int baton) const {
    return reinterpret_cast<char*>(tickets + 1) + baton * baton_bytes;
  }

  __device__ __forceinline__ Flag& flag(int baton) const {
    return *reinterpret_cast<Flag*>(start_of(baton));
  }

  // A lane has four sums of each fragment for every eight rows.
  template <int kFragments, int kTokens, class Visit>
  __device__ __forceinline__ void for_each_four(int baton, int rows, Visit visit) const {
    float4* const mine =
        reinterpret_cast<float4*>(start_of(baton) + kBatonHeaderBytes) + threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kTokens / 8 * kFragments; ++i) {
      if (i / kFragments * 8 < rows)
        visit(mine + i * kWarpSize, i % kFragments, i / kFragments * 4);
    }
  }
};

}  // namespace fp4::sm90
