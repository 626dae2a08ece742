// This program visits every tile as the scheduler does, and aborts unless each output is covered
// once.
#include <cassert>
#include <vector>

#include "common/tiling.h"

using namespace fp4;

template <int kMaxRows, int kRowStep, int kTileN>
void check(const std::vector<int>& sizes, int n, int max_rows = kMaxRows) {
  const Tiling<kMaxRows, kRowStep, kTileN> tiling{max_rows};
  std::vector<int> row_starts{0}, tile_starts{0};
  for (int rows : sizes) {
    row_starts.push_back(row_starts.back() + rows);
    const int group = row_starts.size() - 2;  // Its scales must end before the next group's.
    assert(first_scale_tile(row_starts[group], group) + ceil_div(rows, kScaleTileRows) <=
           first_scale_tile(row_starts.back(), group + 1));
    tile_starts.push_back(tile_starts.back() + tiling.count(rows, n));
  }
  const int across = ceil_div(n, kTileN);
  assert(tile_starts.back() <= across * max_tiles_m(row_starts.back(), sizes.size(), max_rows));

  std::vector<int> visits(row_starts.back() * across);
  for (int index = 0; index < tile_starts.back(); ++index) {
    const int group = find_range(sizes.size(), index, [&](int i) { return tile_starts[i]; });
    const TileCoord tile = tiling.locate(index - tile_starts[group], sizes[group], n);
    assert(tile.rows > 0 && tile.rows <= max_rows && tile.row + tile.rows <= sizes[group]);
    assert(tile.row % kRowStep == 0);
    assert(tile.column % kTileN == 0 && tile.column < n);
    for (int row = tile.row; row < tile.row + tile.rows; ++row)
      ++visits.at((row_starts[group] + row) * across + tile.column / kTileN);
  }
  for (int count : visits) assert(count == 1);
}

int main() {
  for (int rows = 0; rows < 3200; ++rows) {
    for (int n : {1, 256, 513}) {
      const std::vector<int> sizes{0, rows, 0, 0, rows % 7, 1, 0};
      check<8, 8, 32>(sizes, n);
      check<16, 8, 128>(sizes, n);
      check<64, 8, 256>(sizes, n);
      check<128, 8, 128>(sizes, n);
      for (int max_rows : {32, 104, 176}) check<176, 8, 256>(sizes, n, max_rows);
      check<64, 64, 128>(sizes, n);
      check<128, 128, 256>(sizes, n);
    }
  }
}
