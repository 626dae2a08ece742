// This file sets a cluster up, and checks what must hold when its CTAs exit.
#include "machine.h"

namespace ptxsim {
namespace {

// These bytes are NaN in fp32, fp16 and e4m3, so reading unwritten memory corrupts the result.
constexpr uint8_t kUnwritten = 0xFF;

// Warps, and queues of asynchronous work, get turns in proportion to their weights.
constexpr int kFast = 1024, kSlow = 32, kSlowest = 1;

void check_exit(const Cta& cta) {
  if (!cta.tmem.allocations.empty()) fail(kUnfinishedWork, "exits with tensor memory allocated");
  for (const auto& [_, access] : cta.outstanding) {
    if (!cta.known_at_exit.covers(access.epoch)) {
      fail(kUnfinishedWork, "the CTA exits, and none of its threads has waited for %s",
           describe(access.site).c_str());
    }
  }
}

}  // namespace

Thread::Thread(Warp& warp, int index)
    : registers(warp.cta.cluster.launch.kernel.initial_registers),
      warp(warp),
      cta(warp.cta),
      cluster(cta.cluster),
      index(index),
      local(cluster.launch.kernel.local_bytes, kUnwritten),
      now{cluster.new_agent()} {
  for (const auto& [slot, value] : cluster.launch.kernel.specials) registers[slot] = value(*this);
  tick();
}

Warp::Warp(Cta& cta, int index)
    : cta(cta),
      index(index),
      tmem_loads_awaited(cta.cluster.new_agent()),
      tmem_loads_fenced(cta.cluster.new_agent()) {
  const int end = std::min<int>((index + 1) * kWarpSize, volume(cta.cluster.launch.block));
  for (int i = index * kWarpSize; i < end; ++i) live |= lanes.emplace_back(*this, i).lane_bit();
  ready = live;
  cta.cluster.live_threads += lanes.size();
}

Cta::Cta(Cluster& cluster, int rank) : cluster(cluster), rank(rank) {
  const Launch& launch = cluster.launch;
  position = unflatten(rank, launch.cluster);
  for (int i = 0; i < 3; ++i) position[i] += cluster.position[i] * launch.cluster[i];
  shared.bytes.assign(launch.kernel.dynamic_shared_start + launch.dynamic_shared_bytes, kUnwritten);
  shared.cells.resize(shared.bytes.size() / SharedMemory::kCellBytes + 1);
  shared.mbarrier_parts.resize(shared.cells.size());
  const int usual = cluster.random(4) ? kFast : kSlow;
  for (uint32_t i = 0; i * kWarpSize < volume(launch.block); ++i) {
    warps.emplace_back(*this, i).weight = cluster.random(4) ? usual : kSlowest;
  }
}

Cluster::Cluster(Launch& launch, uint64_t index)
    : launch(launch),
      waivers(launch.device.waivers),
      position(unflatten(index, launch.clusters())),
      random_state(launch.device.seed ^ index << 32) {
  for (uint32_t rank = 0; rank < volume(launch.cluster); ++rank) ctas.emplace_back(*this, rank);
}

// This is SplitMix64. The standard distributions would differ between C++ libraries.
uint64_t Cluster::random(uint64_t bound) {
  uint64_t x = random_state += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return (x ^ x >> 31) % bound;
}

void Cluster::later(const Access& access, std::function<void()> work) {
  constexpr int kWeights[] = {kFast, kSlow, kSlowest};
  Queue& queue = queues[access.epoch.agent];
  if (queue.work.empty()) queue.weight = kWeights[random(3)];
  queue.work.emplace_back(access.site, std::move(work));
}

int Cta::live_warps() const {
  return std::count_if(warps.begin(), warps.end(), [](const Warp& warp) { return warp.live; });
}

void Cta::track_until_exit(const Access& access) {
  if (!live_warps()) fail(kUnfinishedWork, "is aimed at rank %d, which has exited", rank);
  outstanding[access.epoch.agent] = access;
}

void exit_thread(Thread& t) {
  t.warp.live &= ~t.lane_bit();
  t.warp.ready &= ~t.lane_bit();
  t.cta.known_at_exit.join(t.clock.done);
  if (t.cluster_arrivals > t.cluster.barrier.phase) --t.cluster.barrier.arrived;
  t.cluster.barrier.complete_if_full(--t.cluster.live_threads);
  if (t.warp.live) return;
  const int live_warps = t.cta.live_warps();
  for (Barrier& barrier : t.cta.barriers) barrier.complete_if_full(live_warps * kWarpSize);
  if (!live_warps) check_exit(t.cta);
}

void WaitQueue::add(Thread& thread) {
  thread.warp.ready &= ~thread.lane_bit();
  threads_.push_back(&thread);
}

void WaitQueue::wake(const Clock& acquired) {
  for (Thread* thread : std::exchange(threads_, {})) {
    thread->clock.join(acquired);
    thread->warp.ready |= thread->lane_bit();
  }
}

Action for_each_lane(Action action) {
  return [=](Thread& first) {
    for (Thread* lane : first.warp.converged) action(*lane);
  };
}

std::string describe(const Instruction& instruction) {
  constexpr size_t kLongest = 160;
  std::string source;
  for (const char c : instruction.source.substr(0, kLongest)) {
    if (!std::isspace(c)) {
      source += c;
    } else if (!source.ends_with(' ')) {
      source += ' ';
    }
  }
  return text("line %d `%s`", instruction.line, source.c_str());
}

std::string describe(Site site) {
  const Thread& t = *site.thread;
  const Shape &grid = t.cluster.launch.grid, &at = t.cta.position;
  return text("CTA %u, warp %d, lane %d, %s", at[0] + grid[0] * (at[1] + grid[1] * at[2]),
              t.warp.index, t.lane(), describe(*site.instruction).c_str());
}

}  // namespace ptxsim
