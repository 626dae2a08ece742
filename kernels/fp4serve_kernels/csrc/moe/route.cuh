// This kernel sorts slots by expert, with a counting sort in one CTA.
//
// The order of an expert's rows varies from run to run, but the results do not. A row's output does
// not depend on its position, and the combine goes in slot order.
#pragma once

#include <cub/block/block_scan.cuh>

#include "moe/params.cuh"

namespace fp4::moe {

constexpr int kRouteThreads = kMaxGroups;  // There is one thread for each expert.

template <class Visit>
__device__ __forceinline__ void for_each_slot(const MoeParams& layer, Visit visit) {
  const unsigned slots = layer.slots();
  for (unsigned first = threadIdx.x; first < slots; first += kSlotsAtOnce * kRouteThreads) {
    int experts[kSlotsAtOnce];
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i)
      experts[i] = layer.expert_of(min(first + i * kRouteThreads, slots - 1));
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      if (first + i * kRouteThreads < slots) visit(first + i * kRouteThreads, experts[i]);
    }
  }
}

__global__ void __launch_bounds__(kRouteThreads) route(const __grid_constant__ MoeParams layer) {
  using Scan = cub::BlockScan<int, kRouteThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  // Each counter first counts an expert's rows, and later holds its next free row.
  __shared__ int counters[kRouteThreads];

  pdl_wait();
  counters[threadIdx.x] = 0;
  __syncthreads();
  for_each_slot(layer, [&](unsigned, int expert) {
    if (expert >= 0) atomicAdd(&counters[expert], 1);
  });
  __syncthreads();

  const int size = counters[threadIdx.x];
  int start;
  Scan(scan).ExclusiveSum(size, start);
  counters[threadIdx.x] = start;
  if (threadIdx.x < layer.experts) layer.sizes[threadIdx.x] = size;
  if (threadIdx.x == kRouteThreads - 1) layer.slot_rows[layer.slots()] = start + size;
  __syncthreads();

  for_each_slot(layer, [&](unsigned slot, int expert) {
    layer.slot_rows[slot] = expert >= 0 ? atomicAdd(&counters[expert], 1) : expert;
  });
}

}  // namespace fp4::moe
