// The kernels of the main library.
#include "kernels/kernels.h"

std::vector<fp4::Variant> fp4::list_variants() {
  std::vector<Variant> all;
  for (const auto& some : {portable_blocked_variants(), portable_fragments_variants(),
                           sm90_variants(), sm100_variants()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}
