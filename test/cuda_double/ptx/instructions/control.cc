// Branches, barriers, fences, and what the lanes of a warp do together.
#include "ptx/statement.h"

namespace {

bool decode_branch(Statement& s) {
  s.ignore({"uni", "idx"});
  std::optional<Register> index;
  if (s.opcode == "brx") index = s.single(0);
  auto jump = [index, targets = s.instruction.branch_targets](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) {
      u32 chosen = index ? warp.read<u32>(*index, lane) : 0;
      require(chosen < targets.size(), LAUNCH_FAILED, "a branch beyond its table");
      warp.next[lane] = targets[chosen];
    }
  };
  return s.runs(jump, index ? Instruction::INDEXED_BRANCH : Instruction::BRANCH);
}

bool decode_barrier(Statement& s) {
  if (s.take("warp")) {
    s.ignore({"sync"});
    s.kernel.syncs_lanes = true;
    return s.does_nothing(Instruction::WHOLE_WARP);
  }
  bool waits = !s.take("arrive"), is_counted = s.operands.size() > 1;
  s.ignore({"sync", "aligned", "cta"});
  s.kernel.syncs_part_of_block |= is_counted;
  Register name = s.single(0), threads = is_counted ? s.single(1) : Register{};
  auto arrive = [=](Warp& warp, LaneMask mask) {
    int id = warp.read<u32>(name, first_lane(mask)) % Block::BARRIERS;
    Block::Barrier& barrier = warp.block->barriers[id];
    barrier.arrived += WARP_SIZE;
    if (Ordering* ordering = warp.block->shared.ordering.get())
      ordering->release(warp.number(), barrier.clock);
    barrier.expected = is_counted ? warp.read<u32>(threads, first_lane(mask)) : 0;
    warp.awaited_barrier = waits ? id : Warp::NO_BARRIER;
    warp.yields = true;
  };
  return s.runs(arrive, Instruction::WHOLE_WARP);
}

bool decode_election(Statement& s) {
  s.ignore({"sync"});
  Register leader = s.operand(0).registers.front(), is_leader = s.operand(0).registers.back();
  auto elect = [=](Warp& warp, LaneMask mask) {
    warp.write<u32>(leader, mask, [&](int) { return first_lane(mask); });
    warp.write<u32>(is_leader, mask, [&](int lane) { return lane == first_lane(mask); });
  };
  return s.runs(elect, Instruction::WHOLE_WARP);
}

bool decode_shuffle(Statement& s) {
  enum Mode { UP, DOWN, BUTTERFLY, INDEX };
  int mode = s.take_one_of({"up", "down", "bfly", "idx"});
  if (mode < 0 || !s.take("sync")) return false;
  const auto& results = s.operand(0).registers;
  Register to = results[0], is_in_range = results.size() > 1 ? results[1] : Register{SINK};
  Register from = s.single(1), selector = s.single(2), segments = s.single(3);
  auto shuffle = [=](Warp& warp, LaneMask mask) {
    Row before = warp.rows[from.row];
    for (int lane : Lanes{mask}) {
      int chosen = warp.read<u32>(selector, lane) & 31, packed = warp.read<u32>(segments, lane);
      int segment_bits = packed >> 8 & 31, first = lane & segment_bits;
      int limit = first | (packed & 31 & ~segment_bits);
      int source = mode == UP          ? lane - chosen
                   : mode == DOWN      ? lane + chosen
                   : mode == BUTTERFLY ? lane ^ chosen
                                       : first | (chosen & ~segment_bits);
      bool in_range = mode == UP ? source >= limit : source <= limit;
      require(!in_range || mask >> source & 1, LAUNCH_FAILED,
              "a shuffle reads a lane that is not taking part");
      warp.write_bits(is_in_range, lane, in_range);
      warp.write_bits(to, lane, before.lanes[in_range ? source : lane]);
    }
  };
  return s.runs(shuffle, Instruction::WHOLE_WARP);
}

bool decode_proxy_fence(Statement& s) {
  bool is_async = s.take("async"), acquires_map = s.take("tensormap::generic") && s.take("acquire");
  s.modifiers.clear();
  if (acquires_map) {
    return s.runs([map = s.address(0, Space::GENERIC)](Warp& warp, LaneMask mask) {
      warp.block->unacquired_maps.erase(map.in_lane(warp, first_lane(mask)));
    });
  }
  return s.runs([=](Warp& warp, LaneMask) {
    if (is_async && warp.block->shared.ordering) warp.block->shared.ordering->fence_proxy(warp.number());
  });
}

}  // namespace

bool decode_control(Statement& s) {
  const std::string& op = s.opcode;
  if (op == "bra" || op == "brx") return decode_branch(s);
  if (op == "ret" || op == "exit")
    return s.runs([](Warp& warp, LaneMask mask) { warp.alive &= ~mask; }, Instruction::EXIT);
  if (op == "trap") return s.runs([](Warp&, LaneMask) { fail(LAUNCH_FAILED, "trap"); });
  if (op == "bar" || op == "barrier") return decode_barrier(s);
  if (op == "elect") return decode_election(s);
  if (op == "shfl") return decode_shuffle(s);
  if (op == "fence" && s.take("proxy")) return decode_proxy_fence(s);
  // Every access takes effect at once, so any other fence has nothing to order. The rest are hints.
  bool is_fence = op == "fence" || op == "membar";
  if (!is_fence && op != "prefetch" && op != "setmaxnreg" && op != "griddepcontrol") return false;
  s.kernel.syncs_blocks |= is_fence && s.take_one_of({"gpu", "gl", "sys"}) >= 0;
  s.modifiers.clear();
  return s.does_nothing();
}
