// This file lists the kernels of the main library.
#include <utility>

#include "sm90/instances.h"

namespace fp4 {
namespace {

template <int... kNumbers>
std::vector<KernelEntry> sm90_kernels(std::integer_sequence<int, kNumbers...>) {
  return {sm90::instance<kNumbers>()...};
}

}  // namespace

std::vector<KernelEntry> list_kernels() {
  std::vector<KernelEntry> all;
  for (const auto& some :
       {sm80_blocked_kernels(), sm80_fragments_kernels(),
        sm90_kernels(std::make_integer_sequence<int, sm90::kInstances>()), sm100_kernels()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

}  // namespace fp4
