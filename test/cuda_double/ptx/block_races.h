// Finds races between the blocks of one launch, byte by byte, in global memory.
//
// Blocks run one after another. A block races with an earlier one if it changes a byte that the other
// touched, or reads one that the other changed. Writing what is already there changes nothing.
#pragma once

#include "common.h"
#include "ptx/numbers.h"

// Blocks are numbered through all launches, so nothing has to be cleared between two.
struct BlockNumbers {
  u64 first_of_launch;
  u64 current;
};

// Of one aligned line of memory. All zeros is an untouched line.
class LineHistory {
 public:
  static constexpr u64 BYTES = 64;

  // Each of these returns whether the access races. An access never leaves its line.

  bool read(u64 address, u32 size, BlockNumbers blocks) {
    u64 bytes = touch(address, size, blocks);
    return earlier.changed & ~latest.changed & bytes;
  }

  bool write(u64 address, u32 size, bool changes, BlockNumbers blocks) {
    u64 bytes = touch(address, size, blocks);
    // A block that writes what an earlier one wrote may read it back.
    latest.changed |= changes ? bytes : bytes & earlier.changed;
    return changes && earlier.touched & bytes;
  }

 private:
  // A bit for each byte.
  struct Marks {
    u64 touched, changed;
  };

  u64 touch(u64 address, u32 size, BlockNumbers blocks) {
    if (latest_block != blocks.current) {
      bool is_same_launch = latest_block >= blocks.first_of_launch;
      earlier = is_same_launch ? Marks{earlier.touched | latest.touched, earlier.changed | latest.changed}
                               : Marks{};
      latest = {};
      latest_block = blocks.current;
    }
    u64 bytes = low_bits(size) << address % BYTES;
    latest.touched |= bytes;
    return bytes;
  }

  Marks earlier, latest;
  u64 latest_block;
};
