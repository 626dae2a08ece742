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

FP4_HOST_DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }

// The last index below `count` whose start is at most `position`. Starts never decrease, and the
// first is 0, so ranges that are empty are stepped over.
template <class StartOf>
FP4_HOST_DEVICE int find_range(int count, int position, StartOf start_of) {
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

  FP4_HOST_DEVICE static int count(int rows, int n) {
    return ceil_div(rows, kMaxRows) * ceil_div(n, kColumns);
  }

  FP4_HOST_DEVICE static Extent locate(int index, int rows, int n) {
    const int down = ceil_div(rows, kMaxRows);
    const int band_tiles = kBand * ceil_div(n, kColumns);
    const int band_start = index / band_tiles * kBand;
    const int band_height = smaller(kBand, down - band_start);
    const int within = index % band_tiles;

    const int height = round_up(ceil_div(rows, down), kRowStep);
    const int row = (band_start + within % band_height) * height;
    return {row, smaller(height, rows - row), within / band_height * kColumns};
  }
};

}  // namespace fp4
