// This header lists the kernel's instances. Each is slow to compile, so _native/build_config.py
// makes a translation unit of instance.cu for each.
#pragma once

#include <iterator>

#include "host/kernels.h"

namespace fp4::sm90 {

struct Shape {  // These are the parameters of Config.
  int max_tokens, columns, warp_fragments, split_k, stages;
};

// Each has as many stages as fit, except 32x256, which more stages would slow down.
constexpr Shape kShapes[] = {
    {144, 256, 2, 1, 7},  // This serves most launches.
    {176, 256, 2, 1, 6},  // This has a stage fewer, but decodes a taller group's weights once.
    {128, 128, 1, 1, 5},  // This serves launches of about one wave.
    {32, 256, 2, 1, 8},   // This serves few rows.
    {16, 64, 1, 2, 11},   // This serves few rows and few columns.
};
// Each shape has a float16 instance, followed by a bfloat16 one.
constexpr int kInstances = 2 * std::size(kShapes);

template <int kNumber>
KernelEntry instance();

}  // namespace fp4::sm90
