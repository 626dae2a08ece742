// How groups are cut into tiles. Plain C++, so that a CPU test can walk every tile.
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
FP4_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FP4_HOST_DEVICE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

// The last index below `count` whose start is at most `position`. Starts never decrease, and the
// first is 0, so ranges that are empty are stepped over.
template <class Position, class StartOf>
FP4_HOST_DEVICE int find_range(int count, Position position, StartOf start_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (start_of(middle) <= position ? low : high) = middle;
  }
  return low;
}

// However `rows` are shared among `groups`, one column of tiles has no more than this many.
FP4_HOST_DEVICE constexpr int most_tiles_down(int rows, int groups, int tile_rows) {
  const int started = smaller(rows, groups);
  return started + (rows - started) / tile_rows;
}

constexpr int kScaleTileRows = 128;

// In the 128x4 layout of activations' scales, each group starts a new tile. This gives every group
// before `group` room for its padding, and needs only the count of their `rows`. Given all groups
// and all rows, it is the height of the layout in tiles.
FP4_HOST_DEVICE constexpr int first_scale_tile(int rows, int group) {
  return (rows + (kScaleTileRows - 1LL) * smaller(rows, group)) / kScaleTileRows;
}

struct Extent {
  int row, rows, column;
};

// Tiles are kColumns wide. A group's rows are shared evenly among as few tiles as can hold them,
// in steps of kRowStep, so that a kernel with a choice of heights multiplies little padding.
template <int kMaxRows, int kRowStep, int kColumns>
struct Tiling {
  static_assert(kMaxRows % kRowStep == 0);

  // Tiles run down a band of this many, then across. Those that run at the same time then share
  // both weights and activations in L2, however tall the group is.
  static constexpr int kBand = 8;

  int max_rows = kMaxRows;  // a launch may lower it, in whole steps, to have more tiles

  // A kernel waits for these before its first copy, and a GPU divides slowly, signed numbers worse.
  FP4_HOST_DEVICE unsigned tiles_down(unsigned rows) const {
    return (rows + max_rows - 1) / max_rows;
  }
  FP4_HOST_DEVICE static unsigned tiles_across(unsigned n) { return (n + kColumns - 1) / kColumns; }

  FP4_HOST_DEVICE int count(int rows, int n) const { return tiles_down(rows) * tiles_across(n); }

  // Of all the group's tiles but those in its last row.
  FP4_HOST_DEVICE int height(unsigned rows) const {
    const unsigned steps = (rows + kRowStep - 1) / kRowStep, down = tiles_down(rows);
    return (down > 1 ? (steps + down - 1) / down : steps) * kRowStep;
  }

  FP4_HOST_DEVICE Extent locate(unsigned index, int rows, int n) const {
    if (rows <= max_rows) return {0, rows, int(index * kColumns)};
    const unsigned down = tiles_down(rows), band_tiles = kBand * tiles_across(n);
    const unsigned band = down > kBand ? index / band_tiles : 0, within = index - band * band_tiles;
    const unsigned band_height = smaller<unsigned>(kBand, down - band * kBand);
    const int row = (band * kBand + within % band_height) * height(rows);
    return {row, smaller(height(rows), rows - row), int(within / band_height * kColumns)};
  }
};

}  // namespace fp4
