// This file cuts groups into tiles. It is plain C++, so that a CPU test can visit every tile.
#pragma once

#ifdef __CUDACC__
#define FP4_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FP4_HOST_DEVICE inline
#endif

namespace fp4 {

template <class T>
FP4_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0);
}

template <class T>
FP4_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
FP4_HOST_DEVICE constexpr T min_of(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FP4_HOST_DEVICE constexpr T max_of(T a, T b) {
  return a > b ? a : b;
}

// Returns the last index below `count` whose start is at most `position`. Starts never decrease,
// and the first is 0, so empty ranges are skipped.
template <class Position, class StartOf>
FP4_HOST_DEVICE int find_range(int count, Position position, StartOf start_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (start_of(middle) <= position ? low : high) = middle;
  }
  return low;
}

// Returns the most tiles that can lie along M, however `rows` are divided among `groups`.
FP4_HOST_DEVICE constexpr int max_tiles_m(int rows, int groups, int tile_rows) {
  const int started = min_of(rows, groups);
  return started + (rows - started) / tile_rows;
}

constexpr int kScaleTileRows = 128;

// In the 128x4 layout of activation scales, each group starts a new tile. This returns that tile's
// index from only the number of `rows` before `group`, by leaving every earlier group room for its
// padding. Given all the groups and rows, it returns the layout's height in tiles.
FP4_HOST_DEVICE constexpr int first_scale_tile(int rows, int group) {
  return (rows + (kScaleTileRows - 1LL) * min_of(rows, group)) / kScaleTileRows;
}

struct TileCoord {
  int row, rows, column;
};

// Tiles are kTileN wide. A group's rows are spread evenly over as few tiles as can hold them, in
// steps of kRowStep, so that a kernel with a choice of heights multiplies little padding.
template <int kMaxRows, int kRowStep, int kTileN>
struct Tiling {
  static_assert(kMaxRows % kRowStep == 0);

  // Tiles are rasterised down a band of this many, and then across. Tiles that run at the same time
  // then share both weights and activations in L2, however tall the group is.
  static constexpr int kBand = 8;

  int max_rows = kMaxRows;  // A launch may lower this, in whole steps, to get more tiles.

  // These two delay a kernel's first copy. They are unsigned because a GPU divides slowly, and
  // divides signed numbers more slowly still.
  FP4_HOST_DEVICE unsigned tiles_m(unsigned rows) const { return (rows + max_rows - 1) / max_rows; }
  FP4_HOST_DEVICE static unsigned tiles_n(unsigned n) { return (n + kTileN - 1) / kTileN; }

  FP4_HOST_DEVICE int count(int rows, int n) const { return tiles_m(rows) * tiles_n(n); }

  // Returns the height of the group's tiles. Those in its last row may be shorter.
  FP4_HOST_DEVICE int height(unsigned rows) const {
    const unsigned steps = (rows + kRowStep - 1) / kRowStep, count_m = tiles_m(rows);
    return (count_m > 1 ? (steps + count_m - 1) / count_m : steps) * kRowStep;
  }

  FP4_HOST_DEVICE TileCoord locate(unsigned index, int rows, int n) const {
    if (rows <= max_rows) return {0, rows, int(index * kTileN)};
    const unsigned count_m = tiles_m(rows), band_tiles = kBand * tiles_n(n);
    const unsigned band = count_m > kBand ? index / band_tiles : 0,
                   within = index - band * band_tiles;
    const unsigned band_height = min_of<unsigned>(kBand, count_m - band * kBand);
    const int row = (band * kBand + within % band_height) * height(rows);
    return {row, min_of(height(rows), rows - row), int(within / band_height * kTileN)};
  }
};

}  // namespace fp4
