// mbarrier.
#include "ptx/instructions/hopper/hopper.h"

namespace {

bool decode_initialisation(Statement& s) {
  return s.runs([address = s.address(0, Space::SHARED), count = s.single(1)](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) {
      u32 arrivals = warp.read<u32>(count, lane);
      MBarrier::at(warp, address.in_lane(warp, lane)) = {.expected_arrivals = arrivals,
                                                         .pending_arrivals = arrivals};
    }
  });
}

// A third operand is the bytes to expect, or else the count of arrivals.
bool decode_arrival(Statement& s) {
  bool expects_bytes = s.take("expect_tx"), has_amount = s.operands.size() > 2;
  Address address = s.address(1, Space::SHARED);
  Register amount = has_amount ? s.single(2) : Register{SINK};
  return s.runs([=](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) {
      u32 given = has_amount ? warp.read<u32>(amount, lane) : 1;
      MBarrier::update(warp, address.in_lane(warp, lane), expects_bytes ? 1 : given,
                       expects_bytes ? given : 0);
    }
  });
}

// Lands as few of the barrier's bulk copies as will complete the phase.
bool poll(Warp& warp, u32 address, u32 parity) {
  auto& copies = warp.block->bulk_copies;
  while (MBarrier::at(warp, address).phase == parity) {
    auto oldest = copies.lower_bound(address);
    if (oldest == copies.end() || oldest->first != address) return false;
    copies.extract(oldest).mapped()();
  }
  if (Ordering* ordering = ordering_of(warp)) ordering->observe_phase(warp.number(), address);
  return true;
}

bool decode_wait(Statement& s) {
  Register result = s.single(0), parity = s.single(2);
  return s.runs([=, address = s.address(1, Space::SHARED)](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) {
      bool is_complete = poll(warp, address.in_lane(warp, lane), warp.read<u32>(parity, lane) & 1);
      warp.write_bits(result, lane, is_complete);
      warp.yields |= !is_complete;
    }
  });
}

}  // namespace

bool decode_mbarrier(Statement& s) {
  if (s.opcode != "mbarrier" || s.take_space() != Space::SHARED) return false;
  begin_hopper_statement(s);
  if (s.take("inval")) return s.does_nothing();
  if (s.take("init")) return decode_initialisation(s);
  if (s.take("arrive")) return decode_arrival(s);
  return s.take_one_of({"try_wait", "test_wait"}) >= 0 && s.take("parity") && decode_wait(s);
}
