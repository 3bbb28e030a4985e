// How a warp reaches memory of any state space.
#pragma once

#include "ptx/warp.h"

enum class Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };

// Where a space lies among generic addresses. The low half of a generic address is not the shared address.
constexpr u64 generic_base(Space space) {
  return space == Space::SHARED  ? 0xff00'1100'0000
         : space == Space::LOCAL ? 0xff00'2200'0000
         : space == Space::PARAM ? 0xff00'3300'0000
                                 : 0;
}

// An operand such as [%rd1+16].
struct Address {
  Space space;
  Register base;
  u64 offset;

  u64 in_lane(const Warp& warp, int lane) const { return warp.read_bits(base, lane) + offset; }
};

constexpr u32 WIDEST_ACCESS = 32;

// Checks one lane's access, and gives its bytes. For a write, `incoming` is what is about to be put there.
u8* reach(Warp& warp, int lane, Space space, u64 address, u32 size, Access access,
          const u8* incoming = nullptr);

// Each lane in the mask reads `size` bytes into `data + lane * size`. Only the first `used` need be in
// bounds.
void load(Warp& warp, LaneMask mask, const Address& address, u32 size, u32 used, void* data);

// Each lane in the mask writes the `size` bytes at `data + lane * size`.
void store(Warp& warp, LaneMask mask, const Address& address, u32 size, const void* data);
