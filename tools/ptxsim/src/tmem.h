// Each CTA's tensor memory is 128 lanes by 512 columns of 32 bits.
#pragma once

#include "spaces.h"

namespace ptxsim {

struct TmemAddress {
  uint32_t column : 16;
  uint32_t lane : 16;
};

TmemAddress tmem_address(Thread& thread, const Address& operand);

// Points to the first of some columns of tensor memory.
struct TmemView {
  uint32_t* first;

  uint32_t* lane(int index) const { return first + index * TensorMemory::kColumns; }
};

// Checks bounds, races and fences for `columns` columns of `lanes` lanes, and records the access.
TmemView touch(Cta& cta, TmemAddress start, uint32_t lanes, uint32_t columns, const Access& access,
               const Thread& issuer);

// Returns the CTA of `thread`, or both CTAs of its pair with the leader first.
std::vector<Cta*> cta_group(Thread& thread, int size);

}  // namespace ptxsim
