// A kernel once it is decoded: its instructions, and what they need to run.
#pragma once

#include <bit>
#include <functional>
#include <map>
#include <vector>

#include "common.h"

constexpr int WARP_SIZE = 32;

// A bit for each lane of a warp.
using LaneMask = u32;
constexpr LaneMask ALL_LANES = ~0u;

inline int first_lane(LaneMask mask) { return std::countr_zero(mask); }

// For `for (int lane : Lanes{mask})`.
struct Lanes {
  LaneMask rest;

  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  bool operator==(const Lanes&) const = default;
  int operator*() const { return first_lane(rest); }
  void operator++() { rest &= rest - 1; }
};

// A warp's registers are rows of one 32-bit word for each lane. A 64-bit register takes two, low half first.
// Constants and special registers have rows too, so every operand is a Register.
struct Register {
  u32 row = 0;
  bool is_wide = true;
};

// The rows that every kernel has. Each of %tid, %ntid, %ctaid and %nctaid has one for x, y and z.
enum FixedRow : u32 {
  SINK = 0,  // "_", which takes any result.
  DYNAMIC_SHARED = 2,
  TID = 4,
  NTID = TID + 3,
  CTAID = NTID + 3,
  NCTAID = CTAID + 3,
  LANEID = NCTAID + 3,
  WARPID,
  FIRST_FREE_ROW,
};

// The first KiB of shared memory is the driver's.
constexpr u32 SHARED_START = 1024;
constexpr u32 MOST_STATIC_SHARED = 48 << 10;

struct Warp;

struct Instruction {
  enum Flow {
    PLAIN,
    WHOLE_WARP,  // Every living lane must get there first.
    BRANCH,
    INDEXED_BRANCH,
    EXIT,
  };

  std::function<void(Warp&, LaneMask)> run;
  Flow flow = PLAIN;
  u32 guard_row = 0;  // None if 0.
  bool is_guard_negated = false;
  std::vector<u32> branch_targets;
  // The rows that it names, none of which a running wgmma may have. A wgmma itself lists none.
  std::vector<u32> rows;
  bool is_plain_move = false;

  // For the profile of one launch. The cost is in wavefronts of shared memory, or sectors of global.
  u64 runs = 0;
  u64 cost = 0;
  u64 least_cost = 0;
  u64 copied_sectors = 0;  // Of a copy between the two, whose cost is that of its shared side.
  std::string text;
};

struct Kernel {
  struct Parameter {
    u32 offset, bytes;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::map<u64, Register> constants;
  u32 rows = FIRST_FREE_ROW;
  u32 parameter_bytes = 0;
  u32 local_bytes = 0;
  u32 static_shared_bytes = 0;
  u32 most_dynamic_shared = MOST_STATIC_SHARED;
  u32 most_threads = 1024;

  bool declares_bounds = false;
  // Ways to synchronise that the quick race checks cannot follow.
  bool syncs_lanes = false;
  bool syncs_part_of_block = false;
  bool syncs_blocks = false;
};
