// Moves between registers: mov, which also packs and unpacks, selp and cvta.
#include "ptx/statement.h"

namespace {

bool decode_unpacking(Statement& s) {
  std::vector<Register> parts = s.operand(0).registers;
  Register whole = s.single(1, s.type().bytes());
  u32 width = 8 * s.type().bytes() / parts.size();
  return s.runs([=](Warp& warp, LaneMask mask) {
    for (u32 n = 0; n < parts.size(); n++) {
      warp.write<u32>(parts[n], mask,
                      [&](int lane) { return warp.read_bits(whole, lane) >> n * width & low_bits(width); });
    }
  });
}

template <class Whole>
bool decode_packing(Statement& s) {
  std::vector<Register> parts = s.operand(1).registers;
  Register whole = s.single(0, sizeof(Whole));
  u32 width = 8 * s.type().bytes() / parts.size();
  return s.runs([=](Warp& warp, LaneMask mask) {
    Whole packed[WARP_SIZE] = {};
    Whole part_bits = low_bits(width);
    for (u32 n = 0; n < parts.size(); n++) {
      for (int lane = 0; lane < WARP_SIZE; lane++)
        packed[lane] |= (warp.read<u32>(parts[n], lane) & part_bits) << n * width;
    }
    warp.write<Whole>(whole, mask, [&](int lane) { return packed[lane]; });
  });
}

template <class T>
bool decode_with_width(Statement& s) {
  if (s.opcode == "selp")
    return s.computes<T, T, T, u32>([](T yes, T no, u32 test) { return test & 1 ? yes : no; });
  if (s.opcode == "cvta") {
    bool is_from_generic = s.take("to");
    T base = generic_base(s.take_space());
    return s.computes<T, T>(
        [change = is_from_generic ? -base : base](T address) { return address + change; });
  }
  if (s.operand(0).registers.size() > 1) return decode_unpacking(s);
  if (s.operand(1).registers.size() > 1) return decode_packing<T>(s);
  return s.computes<T, T>([](T value) { return value; });
}

}  // namespace

bool decode_move(Statement& s) {
  if (s.opcode != "mov" && s.opcode != "selp" && s.opcode != "cvta") return false;
  return s.type().bytes() == 8 ? decode_with_width<u64>(s) : decode_with_width<u32>(s);
}
