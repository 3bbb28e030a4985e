// What Hopper's instructions share.
//
// Products and bulk stores run when they are issued, and bulk loads when their mbarrier is polled. What they
// touch is theirs until they have been awaited, which ptx/ordering.h checks.
#pragma once

#include "ptx/statement.h"

// What every one of them starts with.
inline void begin_hopper_statement(Statement& s) {
  s.kernel.syncs_part_of_block = true;
  s.ignore({"sync", "aligned", "release", "acquire", "relaxed", "cta", "tile"});
}

inline Ordering* ordering_of(Warp& warp) { return warp.block->shared.ordering.get(); }

// Commits or awaits groups, where `groups_of(warp, lane)` finds them.
bool decode_group_control(Statement& s, bool commits, Instruction::Flow flow, auto groups_of) {
  Register groups_left = commits ? Register{SINK} : s.single(0);
  auto control = [=](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{flow == Instruction::WHOLE_WARP ? 1 : mask}) {
      AsyncGroups& groups = groups_of(warp, lane);
      commits ? groups.commit()
              : groups.await(ordering_of(warp), warp.number(), warp.read<u32>(groups_left, lane));
    }
  };
  return s.runs(control, flow);
}

// Shuffles the 16-byte pieces of each `span` bytes by the number of their 128-byte row.
inline u32 swizzled(u32 address, u32 span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

// The real layout is opaque; this one only has to fit its 8 bytes.
struct MBarrier {
  u64 phase : 1;
  u64 expected_arrivals : 15;
  u64 pending_arrivals : 15;
  s64 pending_bytes : 33;

  static MBarrier& at(Warp& warp, u32 address) {
    return *reinterpret_cast<MBarrier*>(reach(warp, 0, Space::SHARED, address, 8, Access::UNWATCHED));
  }

  static void update(Warp& warp, u32 address, u32 arrivals, s64 more_bytes) {
    MBarrier& barrier = at(warp, address);
    Ordering* ordering = ordering_of(warp);
    require(arrivals <= barrier.pending_arrivals, LAUNCH_FAILED,
            "more arrivals than an mbarrier phase expects");
    if (ordering && arrivals) ordering->arrive(warp.number(), address);
    barrier.pending_arrivals -= arrivals;
    barrier.pending_bytes += more_bytes;
    if (barrier.pending_arrivals || barrier.pending_bytes) return;
    barrier.phase ^= 1;
    barrier.pending_arrivals = barrier.expected_arrivals;
    if (ordering) ordering->complete_phase(address);
  }
};
