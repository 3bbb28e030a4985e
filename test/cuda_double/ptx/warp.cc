// How warps take turns, split at branches, and meet at barriers.
#include "ptx/warp.h"

#include <algorithm>

void Warp::set_lanes(u32 row, LaneMask mask, const Row& values) {
  Row merged = rows[row];
  for (int lane = 0; lane < WARP_SIZE; lane++) {
    u32 given = values.lanes[lane];
    merged.lanes[lane] = mask >> lane & 1 ? given : merged.lanes[lane];
  }
  rows[row] = merged;
}

void Warp::extend(Register wide, LaneMask mask, bool is_signed) {
  Row high;
  for (int lane = 0; lane < WARP_SIZE; lane++) high.lanes[lane] = is_signed ? read<s32>(wide, lane) >> 31 : 0;
  set_row(wide.row + 1, mask, high);
}

namespace {

constexpr u32 NOWHERE = ~0u;
constexpr u32 MOST_IDLE_ROUNDS = 100'000;

// Lanes that are at the same instruction.
struct Group {
  LaneMask lanes = 0;
  u32 position = NOWHERE;
  u32 rejoins_at = NOWHERE;  // Where the nearest lanes ahead of it are.
};

// After a split, the lanes that are furthest behind go first.
Group next_group(const Warp& warp) {
  Group group;
  LaneMask ready = warp.alive & ~warp.parked;
  for (int lane : Lanes{ready ? ready : warp.alive})
    group.position = std::min(group.position, warp.next[lane]);
  for (int lane : Lanes{warp.alive}) {
    if (warp.next[lane] == group.position) group.lanes |= 1u << lane;
    if (warp.next[lane] > group.position) group.rejoins_at = std::min(group.rejoins_at, warp.next[lane]);
  }
  require(ready || group.lanes == warp.alive, LAUNCH_FAILED,
          "lanes of one warp wait at different instructions");
  return group;
}

LaneMask lanes_passing_guard(const Warp& warp, const Instruction& instruction) {
  if (!instruction.guard_row) return ALL_LANES;
  LaneMask set = 0;
  for (int lane = 0; lane < WARP_SIZE; lane++)
    set |= (warp.rows[instruction.guard_row].lanes[lane] & 1) << lane;
  return instruction.is_guard_negated ? ~set : set;
}

// ptxas gives both sides of a move one register, or else reports that it has serialised the products.
void require_products_awaited(Warp& warp, const Instruction& instruction) {
  std::vector<u32>& groups = warp.product_groups;
  if (instruction.is_plain_move) {
    groups[instruction.rows[0]] = groups[instruction.rows[1]];
    return;
  }
  for (u32 row : instruction.rows)
    require(!warp.products.is_running(groups[row]), LAUNCH_FAILED,
            "uses a register before its wgmma was awaited");
}

// Runs until the group splits, meets other lanes or has to wait.
void run_group(Warp& warp, Group group) {
  Instruction* code = warp.block->kernel.code.data();
  warp.parked &= ~group.lanes;
  while (group.position != group.rejoins_at && !warp.yields) {
    Instruction& instruction = code[group.position];
    warp.instruction = &instruction;
    if (instruction.flow == Instruction::WHOLE_WARP && group.lanes != warp.alive) {
      warp.parked |= group.lanes;
      break;
    }
    group.position++;
    LaneMask taken = group.lanes & lanes_passing_guard(warp, instruction);
    if (!taken) continue;
    instruction.runs++;
    if (!warp.products.is_idle()) require_products_awaited(warp, instruction);
    if (instruction.flow == Instruction::PLAIN || instruction.flow == Instruction::WHOLE_WARP) {
      instruction.run(warp, taken);
    } else if (instruction.flow == Instruction::BRANCH && taken == warp.alive) {
      group.position = instruction.branch_targets[0];
    } else {
      instruction.run(warp, taken);
      group.lanes &= ~taken;
      break;
    }
  }
  for (int lane : Lanes{group.lanes}) warp.next[lane] = group.position;
}

void run_until_it_yields(Warp& warp) {
  try {
    for (warp.yields = false; warp.alive && !warp.yields;) run_group(warp, next_group(warp));
  } catch (Fault& fault) {
    fault.what +=
        "\n  in warp " + std::to_string(warp.first_thread / WARP_SIZE) + " at: " + warp.instruction->text;
    throw;
  }
}

void open_full_barriers(Block& block, u32 living_warps) {
  for (int id = 0; id < Block::BARRIERS; id++) {
    auto& [arrived, expected, clock] = block.barriers[id];
    if (!arrived || arrived < (expected ? expected : WARP_SIZE * living_warps)) continue;
    arrived = 0;
    block.shared.pass_barrier();
    for (Warp& warp : block.warps) {
      if (warp.awaited_barrier != id) continue;
      warp.awaited_barrier = Warp::NO_BARRIER;
      if (block.shared.ordering) block.shared.ordering->acquire(warp.number(), clock);
    }
  }
}

bool can_run(const Warp& warp) { return warp.alive && warp.awaited_barrier == Warp::NO_BARRIER; }

}  // namespace

void run_block(Block& block) {
  u32 living_warps = block.warps.size();
  for (u32 idle_rounds = 0; living_warps; idle_rounds++) {
    require(idle_rounds <= MOST_IDLE_ROUNDS, LAUNCH_FAILED, "deadlock");
    for (Warp& warp : block.warps) {
      if (!can_run(warp)) continue;
      run_until_it_yields(warp);
      // A warp that yields and can still run is polling, which is not progress.
      if (!can_run(warp)) idle_rounds = 0;
      if (!warp.alive) living_warps--;
      open_full_barriers(block, living_warps);
    }
  }
}
