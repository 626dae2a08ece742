// Asynchronous work signals an mbarrier through these functions.
#pragma once

#include "spaces.h"

namespace ptxsim {

// Checks that `issuer` may use the barrier. At some later time, after the earlier work of the same
// agent, makes `arrivals` arrivals and credits `bytes` bytes, which tell waiters that `work` is
// over.
void signal_later(Thread& issuer, SharedAddress barrier, const Access& work, int arrivals,
                  int bytes);

// Returns the CTAs that a multicast mask names.
std::vector<Cta*> multicast_targets(Cluster& cluster, uint16_t mask);

}  // namespace ptxsim
