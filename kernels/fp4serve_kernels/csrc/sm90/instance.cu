// This file compiles instance number FP4_INSTANCE of the kernel.
#include "sm90/instances.h"
#include "sm90/launcher.cuh"

template <>
fp4::KernelEntry fp4::sm90::instance<FP4_INSTANCE>() {
  constexpr Shape kShape = kShapes[FP4_INSTANCE / 2];
  using C = Config<kShape.max_tokens, kShape.columns, kShape.warp_fragments, kShape.split_k,
                   kShape.stages>;
  return Launcher < C, FP4_INSTANCE % 2 ? kBFloat16 : kFloat16 > ::kernel_entry();
}
