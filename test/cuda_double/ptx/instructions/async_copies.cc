// cp.async. A copy reads at once, and writes as late as it may: when it is awaited.
#include "ptx/profile.h"
#include "ptx/statement.h"

void land_copies(Warp& warp, int lane, u32 groups_left) {
  auto& pending = warp.pending_copies[lane];
  auto copy = pending.begin();
  for (; copy != pending.end() && copy->group + groups_left < warp.committed_groups[lane]; ++copy) {
    warp.block->shared.finish_copy(copy->to, copy->size, warp.first_thread + lane, copy->bytes);
  }
  pending.erase(pending.begin(), copy);
}

namespace {

// What is not read of the copy's size is filled with zeros.
void start_copy(Warp& warp, int lane, u32 to, u64 from, u32 size, u32 bytes_read) {
  require((size == 4 || size == 8 || size == 16) && bytes_read <= size, LAUNCH_FAILED,
          "a cp.async of a bad size");
  require(!((to | from) & (size - 1)), MISALIGNED_ADDRESS, "a misaligned cp.async");
  PendingCopy copy{to, size, warp.committed_groups[lane]};
  if (bytes_read) memcpy(copy.bytes, warp.block->global.reach(from, bytes_read, Access::READ), bytes_read);
  warp.block->shared.start_copy(to, size, warp.first_thread + lane);
  warp.pending_copies[lane].push_back(copy);
}

bool decode_copy(Statement& s) {
  s.ignore({"ca", "cg", "shared", "shared::cta", "global", "L2::128B"});
  Address to = s.address(0, Space::SHARED), from = s.address(1, Space::GLOBAL);
  Register size = s.single(2), bytes_read = s.single(s.operands.size() > 3 ? 3 : 2);
  return s.runs([=](Warp& warp, LaneMask mask) {
    if (warp.block->is_profiled) {
      LaneMask reading = 0;
      for (int lane : Lanes{mask}) reading |= LaneMask(warp.read<u32>(bytes_read, lane) > 0) << lane;
      profile_access(warp, mask, to, warp.read<u32>(size, 0));
      profile_copied(warp, reading, from);
    }
    for (int lane : Lanes{mask}) {
      start_copy(warp, lane, to.in_lane(warp, lane), from.in_lane(warp, lane), warp.read<u32>(size, lane),
                 warp.read<u32>(bytes_read, lane));
    }
  });
}

void commit_group(Warp& warp, LaneMask mask) {
  for (int lane : Lanes{mask}) warp.committed_groups[lane]++;
}

void wait_for_all(Warp& warp, LaneMask mask) {
  commit_group(warp, mask);
  for (int lane : Lanes{mask}) land_copies(warp, lane, 0);
}

}  // namespace

bool decode_async_copy(Statement& s) {
  if (s.opcode != "cp" || !s.take("async")) return false;
  if (s.take("commit_group")) return s.runs(commit_group);
  if (s.take("wait_all")) return s.runs(wait_for_all);
  if (!s.take("wait_group")) return decode_copy(s);
  return s.runs([groups_left = s.single(0)](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) land_copies(warp, lane, warp.read<u32>(groups_left, lane));
  });
}
