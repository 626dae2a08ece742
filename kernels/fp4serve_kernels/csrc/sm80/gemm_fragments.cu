// This is the portable kernel for Hopper's layout, where a chunk is already in the MMA's order.
#include "common/fragments.cuh"
#include "sm80/gemm.cuh"

namespace fp4::sm80 {
namespace {

template <int kSplitK>
class FragmentReader {
 public:
  static constexpr const char* kBackend = "portable-hopper";
  static constexpr Fp4Layout kLayout = kFragments;
  static constexpr int kOnlyCapability = 90;

  __device__ FragmentReader(const Tile& tile, int column) {
    const Problem& problem = *tile.problem;
    const StripLocation location(tile.expert, column / kStripRows, problem.n, problem.k);
    strip_ = reinterpret_cast<const FragmentChunk*>(problem.weight_descriptor().weights.codes) +
             location.first;
    stride_ = location.stride;
  }

  // Each warp copies the chunk that it will multiply.
  __device__ __forceinline__ void copy(FragmentChunk* stage, int first_chunk, int chunks) const {
    constexpr int kVectors = sizeof(FragmentChunk) / sizeof(uint4);
    const int k_slice = threadIdx.x / kWarpSize % kSplitK, lane = threadIdx.x % kWarpSize;
    if (first_chunk + k_slice >= chunks) return;
    auto* const to = reinterpret_cast<uint4*>(stage + k_slice) + lane;
    const auto* const from =
        reinterpret_cast<const uint4*>(strip_ + (first_chunk + k_slice) * stride_) + lane;
#pragma unroll
    for (int first = 0; first < kVectors; first += kWarpSize) {
      if (first + lane < kVectors) ptx::cp_async_16(to + first, from + first);
    }
  }

  template <Fp4Type kType>
  __device__ __forceinline__ static void load_weights(uint32_t (&a)[kChunkSteps][4],
                                                      const FragmentChunk& chunk, int fragment,
                                                      int lane) {
    PackedFragment<kType> packed;
    packed.load(FragmentAddress(&chunk, fragment, lane));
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
}  // namespace fp4::sm80

std::vector<fp4::KernelEntry> fp4::sm80_fragments_kernels() {
  return sm80::kernels<sm80::FragmentReader>();
}
