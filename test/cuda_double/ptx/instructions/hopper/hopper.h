// What Hopper's instructions share.
//
// They compute values only. A product runs when it is issued, so a missing wgmma fence or wait, or a missing
// proxy fence, goes unseen, and a kernel that uses any of them is not checked for races in shared memory.
#pragma once

#include "ptx/statement.h"

// What every one of them starts with.
inline void begin_hopper_statement(Statement& s) {
  s.kernel.syncs_part_of_block = true;
  s.ignore({"sync", "aligned", "release", "acquire", "relaxed", "cta", "tile"});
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

  void update(u32 arrivals, s64 more_bytes) {
    pending_arrivals -= arrivals;
    pending_bytes += more_bytes;
    if (pending_arrivals || pending_bytes) return;
    phase ^= 1;
    pending_arrivals = expected_arrivals;
  }
};
