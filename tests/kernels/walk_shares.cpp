// Shares random launches among workers as the Hopper kernel does. Aborts unless each stage of each
// tile runs once, every baton has its taker, and no worker is given much more than its due.
#include <cassert>
#include <random>
#include <vector>

#include "sm90/shares.h"

using namespace fp4;
using namespace fp4::sm90;

struct Groups {
  std::vector<TileCost> costs, of_tiles;
  std::vector<int> tile_starts{0};
  std::vector<int64_t> cost_starts{0};
  int64_t dearest = 0;

  void add(int tiles, TileCost cost) {
    costs.push_back(cost);
    of_tiles.insert(of_tiles.end(), tiles, cost);
    tile_starts.push_back(tile_starts.back() + tiles);
    cost_starts.push_back(cost_starts.back() + int64_t(tiles) * cost.total());
    if (tiles) dearest = larger<int64_t>(dearest, cost.total());
  }

  int count() const { return costs.size(); }
  int first_tile(int group) const { return tile_starts.at(group); }
  double cost_before(int group) const { return cost_starts.at(group); }
  TileCost tile_cost(int group) const { return costs.at(group); }
};

// Returns the number of tiles that were cut.
int walk(const Groups& groups, int workers) {
  Shares shares(groups);
  shares.divide(workers, groups.dearest);
  const int whole = shares.whole_tiles(), tiles = groups.of_tiles.size();
  // A worker's first ticket is its own index, and it starts on that tile before it knows the rest.
  const bool starts_whole = shares.start_whole(workers, groups.dearest);
  assert(starts_whole ? workers <= whole && whole <= tiles : whole == 0);

  int64_t shared = 0;
  for (int tile = whole; tile < tiles; ++tile) shared += groups.of_tiles[tile].total();
  const int64_t due = larger(ceil_div<int64_t>(shared, workers), groups.dearest);
  const int64_t slack = 6 * TileCost::of_height(176);

  std::vector<int> stages_done(tiles);
  int cuts = 0, baton = -1;  // the tile that the share before left unfinished
  for (int share = 0; share < workers; ++share) {
    int given = -1, legs = 0;
    int64_t load = 0;
    bool took = false;
    const Share own{shares.start_of(share), shares.start_of(share + 1)};
    for (int tile = own.last_tile(); tile >= own.from.tile; --tile) {
      const int first = own.first_stage(tile), end = own.end_stage(tile);
      const TileCost cost = groups.of_tiles.at(tile);
      assert(tile >= whole && first == stages_done[tile] && !took);
      if ((took = first > 0)) assert(tile == baton);
      if (end != kToTheEnd) {
        assert(legs == 0 && end < cost.stages);  // nothing may come before a leg that is awaited
        given = tile;
      }
      stages_done[tile] = smaller(end, cost.stages);
      assert(stages_done[tile] > first);
      load += int64_t(stages_done[tile] - first) * cost.per_stage, ++legs;
    }
    assert(took == (baton >= 0) && load <= due + slack);
    cuts += (baton = given) >= 0;
  }
  assert(baton < 0);
  for (int tile = whole; tile < tiles; ++tile)
    assert(stages_done[tile] == groups.of_tiles[tile].stages);
  return cuts;
}

int main() {
  std::mt19937 random(0);
  const auto below = [&](int limit) { return int(random() % limit); };
  int cuts = 0;
  for (int launch = 0; launch < 4000; ++launch) {
    Groups groups;
    const int most_tiles = 2 << below(8), most_stages = 1 << below(launch % 100 ? 8 : 26);
    for (int count = 1 + below(40); count > 0; --count) {
      groups.add(below(3) ? below(most_tiles) : 0,
                 {1 + below(most_stages), TileCost::of_height(8 + 8 * below(22))});
    }
    if (groups.dearest == 0) continue;
    for (int workers : {1, 2, 7, 132}) cuts += walk(groups, workers);
  }
  assert(cuts > 10000);
}
