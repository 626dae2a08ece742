// This program splits random launches with stream-K, as the Hopper kernel does. It aborts unless
// each stage of each tile runs once, every partial accumulator is consumed, and no CTA gets much
// more than an even load.
#include <cassert>
#include <random>
#include <vector>

#include "sm90/stream_k.h"

using namespace fp4;
using namespace fp4::sm90;

struct Groups {
  std::vector<TileCost> costs, of_tiles;
  std::vector<int> tile_starts{0};
  std::vector<int64_t> cost_starts{0};
  int64_t max_tile_cost = 0;

  void add(int tiles, TileCost cost) {
    costs.push_back(cost);
    of_tiles.insert(of_tiles.end(), tiles, cost);
    tile_starts.push_back(tile_starts.back() + tiles);
    cost_starts.push_back(cost_starts.back() + int64_t(tiles) * cost.total());
    if (tiles) max_tile_cost = max_of<int64_t>(max_tile_cost, cost.total());
  }

  int count() const { return costs.size(); }
  int first_tile(int group) const { return tile_starts.at(group); }
  double cost_before(int group) const { return cost_starts.at(group); }
  TileCost tile_cost(int group) const { return costs.at(group); }
};

// Returns the number of tiles that were split.
int check(const Groups& groups, int ctas) {
  StreamK stream_k(groups);
  stream_k.partition(ctas, groups.max_tile_cost);
  const int whole = stream_k.data_parallel_tiles(), tiles = groups.of_tiles.size();
  // A CTA starts on the tile of its own index before it computes the partition.
  const bool data_parallel = stream_k.starts_data_parallel(ctas, groups.max_tile_cost);
  assert(data_parallel ? ctas <= whole && whole <= tiles : whole == 0);

  int64_t shared = 0;
  for (int tile = whole; tile < tiles; ++tile) shared += groups.of_tiles[tile].total();
  const int64_t even_load = max_of(ceil_div<int64_t>(shared, ctas), groups.max_tile_cost);
  const int64_t slack = 6 * TileCost::wgmma_cycles(176);

  std::vector<int> stages_done(tiles);
  int splits = 0, partial_tile = -1;  // The previous range left this tile unfinished.
  for (int range = 0; range < ctas; ++range) {
    int stored = -1, work_tiles = 0;
    int64_t load = 0;
    bool loaded = false;
    const StreamKRange own{stream_k.start_of(range), stream_k.start_of(range + 1)};
    for (int tile = own.last_tile(); tile >= own.from.tile; --tile) {
      const int first = own.first_stage(tile), end = own.end_stage(tile);
      const TileCost cost = groups.of_tiles.at(tile);
      assert(tile >= whole && first == stages_done[tile] && !loaded);
      if ((loaded = first > 0)) assert(tile == partial_tile);
      if (end != kTileEnd) {
        // The next range waits for this, so it comes first.
        assert(work_tiles == 0 && end < cost.stages);
        stored = tile;
      }
      stages_done[tile] = min_of(end, cost.stages);
      assert(stages_done[tile] > first);
      load += int64_t(stages_done[tile] - first) * cost.per_stage;
      ++work_tiles;
    }
    assert(loaded == (partial_tile >= 0) && load <= even_load + slack);
    splits += (partial_tile = stored) >= 0;
  }
  assert(partial_tile < 0);
  for (int tile = whole; tile < tiles; ++tile)
    assert(stages_done[tile] == groups.of_tiles[tile].stages);
  return splits;
}

int main() {
  std::mt19937 random(0);
  const auto below = [&](int limit) { return int(random() % limit); };
  int splits = 0;
  for (int launch = 0; launch < 4000; ++launch) {
    Groups groups;
    const int most_tiles = 2 << below(8), most_stages = 1 << below(launch % 100 ? 8 : 26);
    for (int count = 1 + below(40); count > 0; --count) {
      groups.add(below(3) ? below(most_tiles) : 0,
                 {1 + below(most_stages), TileCost::wgmma_cycles(8 + 8 * below(22))});
    }
    if (groups.max_tile_cost == 0) continue;
    for (int ctas : {1, 2, 7, 132}) splits += check(groups, ctas);
  }
  assert(splits > 10000);
}
