// This file has a warp's accumulators for the 16-bit tensor cores, and the code that stores them.
#pragma once

#include "common/epilogue.cuh"
#include "common/swiglu.cuh"
#include "ptx/warp.cuh"

namespace fp4 {

// Holds everything that a tile's epilogue needs except the row scales. Constructing one takes a
// chain of dependent loads.
struct EpilogueParams {
  ScaleBias scale_bias;
  void* out;
  int row, rows, n;
  int interleaved;  // See FragmentColumns.
  Fp4Type out_type;
  bool stores_pairs;  // Every even column starts an aligned pair of outputs.
  bool fuse_swiglu;
  Fp4Swiglu swiglu;

  __device__ __forceinline__ explicit EpilogueParams(const Tile& tile)
      : scale_bias(tile, kDecodeCompensation), row(tile.row), rows(tile.rows) {
    const Problem& problem = *tile.problem;
    out = problem.out;
    n = problem.n;
    out_type = problem.out_type;
    fuse_swiglu = problem.fuse_swiglu;
    swiglu = problem.swiglu;
    interleaved = interleaved_columns(problem.weight_descriptor().weights);
    const int pair_bytes = out_type == kFloat32 ? 8 : 4;
    stores_pairs = n % 2 == 0 && (reinterpret_cast<uintptr_t>(out) & pair_bytes - 1) == 0;
  }
};

// Holds the scales of a tile's tokens in shared memory, so that each is worked out only once.
template <int kTokens>
struct TokenScales {
  // Both are indexed by half and then token. Those beyond the tile's rows hold anything.
  alignas(float2) float factors[2][kTokens];
  uint8_t exponents[2][kTokens];  // These are the powers' exponent bits, if has_powers is set.
  bool has_powers;

  // A whole warp must call this.
  __device__ __forceinline__ void fill(const EpilogueParams& epilogue) {
    const bool is_extreme = __ballot_sync(~0u, !fill_ordinary(epilogue));
    if (lane() == 0) has_powers = is_extreme;
    if (__builtin_expect(is_extreme, false)) fill_extreme(epilogue);
  }

  __device__ __forceinline__ float power(int half, int token) const {
    return __uint_as_float(exponents[half][token] << kMantissaBits);
  }

 private:
  static constexpr int kMantissaBits = 23;

  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // Returns false if any of the lane's factors needs a power. A short tile waits for this, so it
  // has no chain of branches, and uses float64 only for row scales.
  __device__ __forceinline__ bool fill_ordinary(const EpilogueParams& epilogue) {
    const ScaleBias& scale_bias = epilogue.scale_bias;
    bool is_ordinary = true;
    const auto fill_with = [&](auto factor_of) {
#pragma unroll
      for (int first = 0; first < kTokens; first += kWarpSize) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float factor = factor_of(first + lane(), half);
          if (first + lane() < kTokens) factors[half][first + lane()] = factor;
          is_ordinary &= Scale::is_ordinary(factor);
        }
      }
    };
    if (scale_bias.has_row_scales()) {
      fill_with([&](int token, int half) {
        const int row = epilogue.row + min(token, epilogue.rows - 1);
        return scale_bias.product(scale_bias.row_scale(row), half);
      });
    } else {
      fill_with([&](int, int half) { return scale_bias.shared_factor(half); });
    }
    return is_ordinary;
  }

  // This path is rare, so it is written for size.
  __device__ __forceinline__ void fill_extreme(const EpilogueParams& epilogue) {
#pragma unroll 1
    for (int token = lane(); token < epilogue.rows; token += kWarpSize) {
      const double row_scale = epilogue.scale_bias.row_scale(epilogue.row + token);
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        const Scale scale = epilogue.scale_bias.scale_of(row_scale, half);
        factors[half][token] = scale.factor;
        exponents[half][token] = __float_as_uint(scale.power) >> kMantissaBits;
      }
    }
  }
};

// mma.sync and wgmma lay out accumulators alike. In each group of four, the first two are
// neighbouring tokens of the quad's first weight row, and the last two are those of its second.
//
// In each method, `weight_row` is the warp's first row in the layout's order.
template <int kFragments, int kTokens>
struct Accumulators {
  using Scales = TokenScales<kTokens>;

  float values[kFragments][kTokens / 2] = {};

  // This must come before either store method. Those apply only the scales' factors, which spares
  // nearly every tile a multiplication for each output.
  __device__ __forceinline__ void apply_powers(const EpilogueParams& epilogue, int weight_row,
                                               const Scales& scales) {
    if (__builtin_expect(!ptx::uniform<int>(scales.has_powers), true)) return;
    const Lane lane(epilogue, weight_row, scales);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const int half = epilogue.scale_bias.half_of(lane.columns[f]);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i)
        values[f][i] *= scales.power(half, i / 4 * kMmaTokens + lane.token + i % 2);
    }
  }

  // This may overwrite the accumulators.
  __device__ __forceinline__ void store(const EpilogueParams& epilogue, int weight_row,
                                        const Scales& scales) {
    const Lane lane(epilogue, weight_row, scales);
    if (!epilogue.stores_pairs) return store_scalars(epilogue, lane);
    with_output(epilogue, [&](auto* out) {
      store_pairs<kFragments>(out, epilogue.n, epilogue, lane, [](Pairs&) {});
    });
  }

  template <class Out>
  __device__ __forceinline__ void store_swiglu(const EpilogueParams& epilogue, int weight_row,
                                               const Scales& scales) const {
    static_assert(kFragments == 2, "one of gate, and one of up");
    auto* const out = static_cast<Out*>(epilogue.out);
    __builtin_assume(__isGlobal(out));
    store_pairs<1>(out, epilogue.n / 2, epilogue, Lane(epilogue, weight_row, scales),
                   [params = epilogue.swiglu](Pairs& pairs) {
                     const float2 gate = pairs[0], up = pairs[1];
                     pairs[0] = {swiglu(params, gate.x, up.x), swiglu(params, gate.y, up.y)};
                   });
  }

 private:
  using Pairs = float2[kFragments];
  static constexpr int kMmaTokens = 8;

  // Holds a lane's output columns, with their scales and biases.
  struct Lane {
    int token, columns[kFragments];
    const float* factors[kFragments];
    float2 biases[kFragments];

    __device__ __forceinline__ Lane(const EpilogueParams& epilogue, int weight_row,
                                    const Scales& scales)
        : token(threadIdx.x % 4 * 2) {
      const FragmentColumns fragments(epilogue.interleaved, weight_row);
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        columns[f] = fragments.of(f) + fragment_row(threadIdx.x % kWarpSize / 4, 0);
        const ScaleBias& scale_bias = epilogue.scale_bias;
        factors[f] = &scales.factors[scale_bias.half_of(columns[f])][token];
        biases[f] = {scale_bias.bias_of(columns[f]), scale_bias.bias_of(columns[f] + 1)};
      }
    }

    // Loads the factors of the lane's two tokens among the eight from `first` on.
    __device__ __forceinline__ void load_factors(Pairs& to, int first) const {
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        to[f] = *reinterpret_cast<const float2*>(factors[f] + first);
    }
  };

  // Applies scales and bias to the lane's token `i`, whose group of four accumulators is at `at`.
  __device__ __forceinline__ void apply_scale_bias(Pairs& pairs, const Lane& lane, int at, int i,
                                                   const Pairs& factors) const {
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float factor = i ? factors[f].y : factors[f].x;
      pairs[f] = {fmaf(values[f][at + i], factor, lane.biases[f].x),
                  fmaf(values[f][at + i + 2], factor, lane.biases[f].y)};
    }
  }

  // Applies `transform` to each token's pairs, and stores the first kStored of them.
  template <int kStored, class Out, class Transform>
  __device__ __forceinline__ void store_pairs(Out* out, int width, const EpilogueParams& epilogue,
                                              const Lane& lane, Transform transform) const {
    const int rows = epilogue.rows;
    Out* first_outputs[kStored];
    int tokens[kStored];  // These count from the lane's first token to the tile's end.
#pragma unroll
    for (int f = 0; f < kStored; ++f) {
      first_outputs[f] = out + int64_t(epilogue.row + lane.token) * width + lane.columns[f];
      tokens[f] = lane.columns[f] < width ? rows - lane.token : 0;
    }
#pragma unroll
    for (int first = 0; first < kTokens; first += kMmaTokens) {
      // Branching on every token would stop their arithmetic from overlapping.
      if (first % (2 * kMmaTokens) == 0 && first >= rows) break;
      Pairs factors;
      lane.load_factors(factors, first);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Pairs pairs;
        apply_scale_bias(pairs, lane, first / 2, i, factors);
        transform(pairs);
#pragma unroll
        for (int f = 0; f < kStored; ++f)
          store_pair_if(first + i < tokens[f], first_outputs[f] + int64_t(width) * (first + i),
                        pairs[f]);
      }
    }
  }

  // This path is rare, so it is written for size. Registers cannot be indexed at run time, so it
  // shifts the accumulators down after each step.
  __device__ __forceinline__ void store_scalars(const EpilogueParams& epilogue, const Lane& lane) {
#pragma unroll 1
    for (int first = 0; first < epilogue.rows; first += kMmaTokens) {
      Pairs factors;
      lane.load_factors(factors, first);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = first + lane.token + i;
        Pairs pairs;
        apply_scale_bias(pairs, lane, 0, i, factors);
        with_output(epilogue, [&](auto* out) {
          out += int64_t(epilogue.row + token) * epilogue.n;
#pragma unroll
          for (int f = 0; f < kFragments; ++f) {
            const int column = lane.columns[f];
            if (token < epilogue.rows && column < epilogue.n) out[column] = pairs[f].x;
            if (token < epilogue.rows && column + 1 < epilogue.n) out[column + 1] = pairs[f].y;
          }
        });
      }
#pragma unroll
      for (int i = 0; i < kFragments * (kTokens - kMmaTokens) / 2; ++i)
        values[i % kFragments][i / kFragments] = values[i % kFragments][i / kFragments + 4];
    }
  }
};

}  // namespace fp4
