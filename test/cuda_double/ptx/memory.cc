#include "ptx/memory.h"

#include <algorithm>

#include "ptx/profile.h"

namespace {

[[noreturn]] void fail_misaligned(u64 address) {
  fail(MISALIGNED_ADDRESS, "misaligned address " + hex(address));
}

bool is_aligned(u64 address, u32 size) { return !(address & (std::min(size, 16u) - 1)); }

void check_alignment(u64 address, u32 size) {
  if (!is_aligned(address, size)) fail_misaligned(address);
}

Space space_of_generic(u64 address) {
  for (Space space : {Space::SHARED, Space::LOCAL, Space::PARAM}) {
    if (address - generic_base(space) < 1 << 24) return space;
  }
  return Space::GLOBAL;
}

u8* reach_private(u8* bytes, u64 available, u64 address, u32 size) {
  require(address < available && address + size <= available, ILLEGAL_ADDRESS,
          "out of bounds in local memory or parameters");
  return bytes + address;
}

// Inlined, so that its branches fold where the space, size and access are constants.
[[gnu::always_inline]] inline u8* reach_aligned(Warp& warp, int lane, Space space, u64 address, u32 size,
                                                Access access, const u8* incoming) {
  Block& block = *warp.block;
  if (space == Space::GENERIC) {
    space = space_of_generic(address);
    address -= generic_base(space);
  }
  if (space == Space::GLOBAL) return block.global.reach(address, size, access, incoming);
  if (space == Space::SHARED)
    return block.shared.reach(address, size, warp.first_thread + lane, access, incoming);
  if (space == Space::PARAM)
    return reach_private(block.parameters.data(), block.parameters.size(), address, size);
  u64 each = warp.local_memory.size() / WARP_SIZE;
  return reach_private(warp.local_memory.data() + lane * each, each, address, size);
}

// Where a warp's lanes go, and the data that they move.
struct Transfer {
  Warp& warp;
  LaneMask mask;
  u8* data;
  u64 addresses[WARP_SIZE];

  Transfer(Warp& warp, LaneMask mask, Address address, u32 size, const void* data)
      : warp(warp), mask(mask), data(static_cast<u8*>(const_cast<void*>(data))) {
    if (warp.block->is_profiled) profile_access(warp, mask, address, size);
    const Row &low = warp.rows[address.base.row], &high = warp.rows[address.base.row + address.base.is_wide];
    u64 kept = address.base.is_wide ? ~0ull : ~0u, any_bits = 0;
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      addresses[lane] = ((u64(high.lanes[lane]) << 32 | low.lanes[lane]) & kept) + address.offset;
      any_bits |= addresses[lane];
    }
    if (is_aligned(any_bits, size)) return;
    for (int lane : Lanes{mask}) check_alignment(addresses[lane], size);
  }

  [[gnu::always_inline]] void lane_by_lane(Access access, Space space, u32 size, u32 used) {
    for (int lane : Lanes{mask}) {
      u8* own = data + lane * size;
      u8* bytes = reach_aligned(warp, lane, space, addresses[lane], used, access, own);
      access == Access::READ ? memcpy(own, bytes, size) : memcpy(bytes, own, size);
    }
  }

  template <Access access, u32 size>
  void whole_words(Space space) {
    if (space == Space::SHARED && access == Access::READ) {
      return warp.block->shared.read_lanes<size>(addresses, mask, warp.first_thread, data);
    }
    space == Space::GLOBAL ? lane_by_lane(access, Space::GLOBAL, size, size)
                           : lane_by_lane(access, space, size, size);
  }

  // Much of a model's time is spent here, so the common sizes each get a loop of their own.
  template <Access access>
  void run(Space space, u32 size, u32 used) {
    if (size == 4 && used == 4) return whole_words<access, 4>(space);
    if (size == 8 && used == 8) return whole_words<access, 8>(space);
    if (size == 16 && used == 16) return whole_words<access, 16>(space);
    lane_by_lane(access, space, size, used);
  }
};

}  // namespace

u8* reach(Warp& warp, int lane, Space space, u64 address, u32 size, Access access, const u8* incoming) {
  check_alignment(address, size);
  return reach_aligned(warp, lane, space, address, size, access, incoming);
}

void load(Warp& warp, LaneMask mask, const Address& address, u32 size, u32 used, void* data) {
  Transfer(warp, mask, address, size, data).run<Access::READ>(address.space, size, used);
}

void store(Warp& warp, LaneMask mask, const Address& address, u32 size, const void* data) {
  Transfer(warp, mask, address, size, data).run<Access::WRITE>(address.space, size, size);
}
