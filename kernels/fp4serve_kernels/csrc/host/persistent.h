// This file loads and launches a persistent kernel whose only argument is a LaunchParams.
#pragma once

#include "host/kernels.h"
#include "host/launch_config.h"

namespace fp4 {

template <void (*kEntry)(LaunchParams), int kThreads, class Shared, int kTileCtas = 1>
class PersistentKernel {
 public:
  static KernelEntry kernel_entry(Fp4KernelInfo info, int only_capability, int box_rows) {
    info.tile_ctas = kTileCtas;
    return {info, only_capability, box_rows, load, run};
  }

 private:
  static LaunchConfig launch_config(int clusters, cudaStream_t stream) {
    return LaunchConfig(clusters * kTileCtas, kThreads, sizeof(Shared), stream, kTileCtas);
  }

  static int load(int multiprocessors) {
    set_attribute(kEntry, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared));
    int count;
    if (kTileCtas > 1) {  // A pair needs neighbouring SMs, so some SMs may be left over.
      const LaunchConfig full = launch_config(multiprocessors, nullptr);
      check(cudaOccupancyMaxActiveClusters(&count, kEntry, &full), "sizing a kernel's grid");
      return count;
    }
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kEntry, kThreads, sizeof(Shared)),
          "sizing a kernel's grid");
    return count * multiprocessors;
  }

  static void run(const KernelEntry& kernel, const GemmJob& job) {
    // An FP4 kernel starts on each SM that swizzle_token_scales frees, and waits before its first
    // copy.
    launch_config(job.grid_size(kernel.tile_rows, kernel.tile_columns, job.call.max_resident_ctas),
                  job.stream())
        .pdl(kernel.operand_type == kFloat4 ? job.converts_tokens : use_pdl(job.call.device))
        .launch("launching the GEMM", kEntry, job.launch);
  }
};

}  // namespace fp4
