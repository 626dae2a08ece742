// The kernels of the main library.
#include <utility>

#include "sm90/instances.h"

namespace fp4 {
namespace {

template <int... kNumbers>
std::vector<Variant> sm90_variants(std::integer_sequence<int, kNumbers...>) {
  return {sm90::instance<kNumbers>()...};
}

}  // namespace

std::vector<Variant> list_variants() {
  std::vector<Variant> all;
  for (const auto& some :
       {portable_blocked_variants(), portable_fragments_variants(),
        sm90_variants(std::make_integer_sequence<int, sm90::kInstances>()), sm100_variants()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

}  // namespace fp4
