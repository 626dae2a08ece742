// The instances of the kernel. Each takes long to compile, so _native/recipes.py makes a unit of
// instance.cu for each.
#pragma once

#include <iterator>

#include "kernels/kernels.h"

namespace fp4::sm90 {

struct Shape {  // see Config
  int max_tokens, columns, warp_fragments, teams, stages;
};

// Each has all the stages that fit, but 32x256, which more would make slower.
constexpr Shape kShapes[] = {
    {144, 256, 2, 1, 7},  // for most launches
    {176, 256, 2, 1, 6},  // has a stage fewer, but decodes the weights of a taller group only once
    {128, 128, 1, 1, 5},  // for launches of about one wave
    {32, 256, 2, 1, 8},   // for few rows
    {16, 64, 1, 2, 11},   // for few rows and few columns
};
constexpr int kInstances = 2 * std::size(kShapes);  // float16, then bfloat16, of each

template <int kNumber>
Variant instance();

}  // namespace fp4::sm90
