// The portable kernel on Hopper's layout, where a chunk is already in the MMA's order.
#include "fragments.cuh"
#include "kernels/portable.cuh"

namespace fp4::portable {
namespace {

template <int kTeamWarps>
class FragmentReader {
 public:
  static constexpr const char* kBackend = "portable-hopper";
  static constexpr Fp4Layout kLayout = kFragments;
  static constexpr int kOnlyCapability = 90;

  __device__ FragmentReader(const Tile& tile, int column) {
    const Problem& problem = *tile.problem;
    const StripPlace place(tile.expert, column / kStripRows, problem.n, problem.k);
    strip_ = reinterpret_cast<const FragmentChunk*>(problem.resident().weights.codes) + place.first;
    stride_ = place.stride;
  }

  // Each warp copies the chunk that it will multiply.
  __device__ __forceinline__ void copy(FragmentChunk* stage, int first_chunk, int chunks) const {
    constexpr int kPieces = sizeof(FragmentChunk) / sizeof(uint4);
    const int turn = threadIdx.x / kWarpSize % kTeamWarps, lane = threadIdx.x % kWarpSize;
    if (first_chunk + turn >= chunks) return;
    auto* const to = reinterpret_cast<uint4*>(stage + turn) + lane;
    const auto* const from =
        reinterpret_cast<const uint4*>(strip_ + (first_chunk + turn) * stride_) + lane;
#pragma unroll
    for (int first = 0; first < kPieces; first += kWarpSize) {
      if (first + lane < kPieces) ptx::cp_async_16(to + first, from + first);
    }
  }

  template <Fp4Type kType>
  __device__ __forceinline__ static void load_weights(uint32_t (&a)[kChunkSteps][4],
                                                      const FragmentChunk& chunk, int fragment,
                                                      int lane) {
    PackedFragment<kType> packed;
    packed.load(FragmentPlace(&chunk, fragment, lane));
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) packed.decode(step, a[step]);
  }

  __device__ __forceinline__ static void load_tokens(uint32_t (&b)[2 * kChunkSteps],
                                                     TokenChunk& chunk, int lane) {
    ptx::ldmatrix_x4(b, &chunk.at(lane % 8, lane / 8));
    ptx::ldmatrix_x4(b + 4, &chunk.at(lane % 8, lane / 8 + 4));
  }

 private:
  const FragmentChunk* strip_;
  int stride_;
};

}  // namespace
}  // namespace fp4::portable

std::vector<fp4::Variant> fp4::portable_fragments_variants() {
  return portable::variants<portable::FragmentReader>();
}
