// Sorts slots by expert, by counting, in one CTA.
//
// The order of an expert's rows varies from run to run. No result does: a row's sums do not depend
// on where it lies, and the combine goes by slot.
#pragma once

#include <cub/block/block_scan.cuh>

#include "moe/layer.cuh"

namespace fp4::moe {

constexpr int kRouteThreads = kMaxGroups;  // one for each expert

template <class Visit>
__device__ __forceinline__ void for_each_slot(const Layer& layer, Visit visit) {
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

__global__ void __launch_bounds__(kRouteThreads) route(const __grid_constant__ Layer layer) {
  using Scan = cub::BlockScan<int, kRouteThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int counters[kRouteThreads];  // each expert's rows, and later its next free row

  follow_launch();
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
