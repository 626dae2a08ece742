// Loading and launching a persistent kernel whose one argument is a Launch.
#pragma once

#include "host/check.h"
#include "kernels/kernels.h"

namespace fp4 {

template <void (*kEntry)(Launch), int kThreads, class Shared, int kTileCtas = 1>
class Persistent {
 public:
  static Variant variant(Fp4Variant description, int only_capability, int box_rows) {
    description.tile_ctas = kTileCtas;
    return {description, only_capability, box_rows, load, start};
  }

 private:
  struct Config : cudaLaunchConfig_t {
    cudaLaunchAttribute attributes[2];

    Config(int workers, cudaStream_t stream)
        : cudaLaunchConfig_t{dim3(workers * kTileCtas), kThreads, sizeof(Shared), stream,
                             attributes} {
      if (kTileCtas > 1) add(cudaLaunchAttributeClusterDimension).clusterDim = {kTileCtas, 1, 1};
    }

    cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
      return (attributes[numAttrs++] = {id}).val;
    }
  };

  static int load(int multiprocessors) {
    check(cudaFuncSetAttribute(kEntry, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
          "loading a kernel");
    int count;
    if (kTileCtas > 1) {  // a pair needs neighbouring SMs, so some may be left over
      const Config config(multiprocessors, nullptr);
      check(cudaOccupancyMaxActiveClusters(&count, kEntry, &config), "sizing a kernel's grid");
      return count;
    }
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kEntry, kThreads, sizeof(Shared)),
          "sizing a kernel's grid");
    return count * multiprocessors;
  }

  static void start(const Variant& variant, const Job& job) {
    Config config(job.workers_for(variant.tile_rows, variant.tile_columns, job.call.workers),
                  job.stream());
    // An FP4 kernel starts on each SM that arrange_tokens leaves, and waits before its first copy.
    if (variant.operand_type == kFloat4 && job.stages_tokens) {
      config.add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
    check(cudaLaunchKernelEx(&config, kEntry, job.launch), "launching the GEMM");
  }
};

}  // namespace fp4
