// One worker's way through the schedule: whole tiles for as long as it draws them, then a share.
#pragma once

#include "ptx/warp.cuh"
#include "sm90/exchange.cuh"
#include "sm90/schedule.cuh"

namespace fp4::sm90 {

// A run of one tile's stages. One of no stages follows a worker's last.
struct Leg {
  Tile tile;
  int first_stage, stages;  // after stage 0, it takes the sums of the share before
  int share;
  bool gives;  // the tile's other stages are the next share's
};

// Run by a warp.
template <class Plan>
class Walk {
 public:
  __device__ __forceinline__ Walk(const Plan& plan, const Launch& launch,
                                  const typename Plan::Rules& rules)
      : groups_{plan, launch, rules.tiling}, shares_(groups_) {}

  // It touches no global memory, and may be called again for a new plan.
  __device__ __forceinline__ void start() {
    ticket_ = blockIdx.x;
    draws_ = false;
    if (groups_.have_a_tile_each()) return enter_tile();
    const double dearest = groups_.dearest();
    draws_ = shares_.start_whole(workers(), dearest);
    if (draws_) return enter_tile();
    shares_.divide(workers(), dearest);
    enter_share();
  }

  __device__ __forceinline__ Leg leg() const {
    if (tile_ < share_.from.tile) return {};
    const Tile tile = groups_.tile(tile_);
    const int first = share_.first_stage(tile_), end = share_.end_stage(tile_);
    return {tile, first, min(end, Plan::stages_of(*tile.problem)) - first, ticket_,
            end != kToTheEnd};
  }

  // It calls `await_turn` before it draws a ticket.
  template <class AwaitTurn>
  __device__ __forceinline__ void advance(const Exchange& exchange, AwaitTurn await_turn) {
    --tile_;
    if (!draws_) return;
    const bool first = ticket_ < workers(), speaks = threadIdx.x % kWarpSize == 0;
    if (ticket_ == 0 && speaks) exchange.open_tickets();
    if (first) shares_.divide(workers(), groups_.dearest());  // no leg waited for it
    const int whole = shares_.whole_tiles();
    await_turn();
    if (speaks) ticket_ = exchange.take_ticket(first, whole + workers() - 1);
    ticket_ = ptx::uniform(ticket_);
    if (ticket_ < whole) return enter_tile();
    draws_ = false, ticket_ -= whole;
    enter_share();
  }

 private:
  __device__ static int workers() { return gridDim.x; }

  __device__ __forceinline__ void enter_tile() {
    share_ = {{ticket_}, {min(ticket_ + 1, groups_.first_tile(groups_.count()))}};
    tile_ = share_.last_tile();
  }

  __device__ __forceinline__ void enter_share() {
    const Cut cut = shares_.start_of(ticket_ + threadIdx.x % 2);  // both ends at once
    const auto of_lane = [&](int lane) {
      return Cut{__shfl_sync(~0u, cut.tile, lane), __shfl_sync(~0u, cut.stage, lane)};
    };
    share_ = {of_lane(0), of_lane(1)};
    tile_ = share_.last_tile();
  }

  const typename Plan::Groups groups_;
  Shares<typename Plan::Groups> shares_;
  bool draws_;
  int ticket_;  // the number of a whole tile while it draws, and then of its share
  Share share_;
  int tile_;
};

}  // namespace fp4::sm90
