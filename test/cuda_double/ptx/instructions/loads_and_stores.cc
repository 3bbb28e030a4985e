// ld and st, and the pseudo-instruction that declares the bounds of a buffer.
#include <algorithm>
#include <array>

#include "ptx/statement.h"

namespace {

template <class T, size_t count>
std::array<Register, count> registers_of(const Operand& operand) {
  std::array<Register, count> registers;
  for (size_t n = 0; n < count; n++) {
    registers[n] = operand.registers[n];
    require(sizeof(T) <= 4 || registers[n].is_wide, INVALID_PTX, "a register is too narrow");
  }
  return registers;
}

template <class T, size_t count>
bool decode_load(Statement& s, Space space) {
  auto results = registers_of<T, count>(s.operand(0));
  Address address = s.address(1, space);
  // LLVM widens an aligned load of three elements to four. Nothing reads the last, which may be past the end.
  u32 used_bytes = std::max(s.operand(0).used, 1u) * sizeof(T);
  return s.runs([=](Warp& warp, LaneMask mask) {
    alignas(64) T data[WARP_SIZE][count];
    load(warp, mask, address, sizeof data[0], used_bytes, data);
#pragma GCC unroll 4
    for (size_t n = 0; n < count; n++)
      warp.write<T>(results[n], mask, [&](int lane) { return data[lane][n]; });
  });
}

template <class T, size_t count>
bool decode_store(Statement& s, Space space) {
  auto values = registers_of<T, count>(s.operand(1));
  Address address = s.address(0, space);
  return s.runs([=](Warp& warp, LaneMask mask) {
    alignas(64) T data[WARP_SIZE][count];
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      for (size_t n = 0; n < count; n++) data[lane][n] = warp.read<T>(values[n], lane);
    }
    store(warp, mask, address, sizeof data[0], data);
  });
}

template <class T, size_t count = 1>
bool decode_typed(Statement& s, Space space) {
  bool is_load = s.opcode == "ld";
  if (s.operand(is_load ? 0 : 1).registers.size() == count) {
    return is_load ? decode_load<T, count>(s, space) : decode_store<std::make_unsigned_t<T>, count>(s, space);
  }
  if constexpr (count < 8 && count * sizeof(T) < WIDEST_ACCESS) return decode_typed<T, 2 * count>(s, space);
  return false;
}

// See global_memory.h.
bool decode_bounds(Statement& s) {
  s.kernel.declares_bounds = true;
  Register pointer = s.single(0, 8), size = s.single(1, 8);
  return s.runs([=](Warp& warp, LaneMask mask) {
    int lane = first_lane(mask);
    warp.block->global.declare_bounds(warp.read<u64>(pointer, lane), warp.read<u64>(size, lane));
  });
}

}  // namespace

bool decode_load_or_store(Statement& s) {
  if (s.opcode == "bound") return decode_bounds(s);
  if (s.opcode != "ld" && s.opcode != "st") return false;
  Space space = s.take_space();
  bool is_ordered = s.take_one_of({"volatile", "relaxed", "acquire", "release"}) >= 0;
  s.kernel.syncs_blocks |= is_ordered && space != Space::SHARED;
  s.ignore({"nc", "gpu", "sys", "cta", "ca", "cg", "cs", "v2", "v4", "v8"});

  // Only the size matters, and whether a load extends the sign.
  Type type = s.type();
  switch (type.bytes()) {
    case 1:
      return type.is_signed() ? decode_typed<s8>(s, space) : decode_typed<u8>(s, space);
    case 2:
      return type.is_signed() ? decode_typed<s16>(s, space) : decode_typed<u16>(s, space);
    case 4:
      return type.is_signed() ? decode_typed<s32>(s, space) : decode_typed<u32>(s, space);
    default:
      return type.bytes() == 8 && decode_typed<u64>(s, space);
  }
}
