// The state of a running warp, and of its block.
#pragma once

#include <set>

#include "ptx/async_groups.h"
#include "ptx/global_memory.h"
#include "ptx/kernel.h"
#include "ptx/numbers.h"
#include "ptx/shared_memory.h"

struct alignas(64) Row {
  u32 lanes[WARP_SIZE];
};

// A cp.async that has read its source, and has yet to write.
struct PendingCopy {
  u32 to, size, group;
  u8 bytes[16];
};

struct Block;

struct Warp {
  static constexpr int NO_BARRIER = -1;

  Block* block;
  u32 first_thread;
  std::vector<Row> rows;
  std::vector<u8> local_memory;  // Lane by lane.

  Instruction* instruction;  // The one that is running.
  u32 next[WARP_SIZE];       // Each lane's next instruction.
  LaneMask alive;
  LaneMask parked;  // Waiting for the other lanes at a WHOLE_WARP instruction.
  int awaited_barrier;
  bool yields;  // Set by an instruction after which other warps must get a turn.

  std::vector<PendingCopy> pending_copies[WARP_SIZE];
  u32 committed_groups[WARP_SIZE];
  AsyncGroups products, bulk_stores[WARP_SIZE];
  std::vector<u32> product_groups;  // By row: the last group of wgmma to use it.

  u32 number() const { return first_thread / WARP_SIZE; }

  template <class T>
  Number<T> read(Register from, int lane) const {
    Bits<T> bits = rows[from.row].lanes[lane];
    if constexpr (sizeof(T) == 8) bits |= u64(rows[from.row + 1].lanes[lane]) << 32;
    return from_bits<T>(bits);
  }

  // Of a register of either width.
  u64 read_bits(Register from, int lane) const {
    return from.is_wide ? read<u64>(from, lane) : read<u32>(from, lane);
  }

  void write_bits(Register to, int lane, u64 bits) {
    rows[to.row].lanes[lane] = bits;
    if (to.is_wide) rows[to.row + 1].lanes[lane] = bits >> 32;
  }

  // Sets a register to `value_of(lane)` as a T. So that it can be vectorised, that is called for every lane,
  // in or out of the mask.
  template <class T>
  [[gnu::always_inline]] void write(Register to, LaneMask mask, auto value_of) {
    Row low, high;
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      Bits<T> bits = to_bits<T>(value_of(lane));
      low.lanes[lane] = bits;
      if constexpr (sizeof(T) == 8) high.lanes[lane] = bits >> 32;
    }
    set_row(to.row, mask, low);
    if constexpr (sizeof(T) == 8) {
      set_row(to.row + 1, mask, high);
    } else if (to.is_wide) {
      extend(to, mask, std::is_integral_v<T> && std::is_signed_v<T>);
    }
  }

 private:
  [[gnu::always_inline]] void set_row(u32 row, LaneMask mask, const Row& values) {
    // A copy: if the address of `values` escaped, the loop that fills it would not be vectorised.
    if (mask != ALL_LANES) return set_lanes(row, mask, Row(values));
    rows[row] = values;
  }

  void set_lanes(u32 row, LaneMask mask, const Row& values);
  void extend(Register wide, LaneMask mask, bool is_signed);
};

struct Block {
  struct Barrier {
    u32 arrived = 0;
    u32 expected = 0;  // Threads. 0 means all that are alive.
    Ordering::Clock clock;
  };
  static constexpr int BARRIERS = 16;

  Kernel& kernel;
  GlobalMemory global;
  SharedMemory shared;
  std::vector<u8> parameters;
  bool is_profiled;

  std::vector<Warp> warps;
  Barrier barriers[BARRIERS];
  // By the address of their mbarrier. They land when it is polled.
  std::multimap<u32, std::function<void()>> bulk_copies;
  std::set<u64> unacquired_maps;  // Tensor maps that it has written, and not yet fenced.
};

// Runs a block, whose registers are set up, until all its warps have ended.
void run_block(Block& block);

// Lands the lane's asynchronous copies, but for those of its last `groups_left` groups.
void land_copies(Warp& warp, int lane, u32 groups_left);
