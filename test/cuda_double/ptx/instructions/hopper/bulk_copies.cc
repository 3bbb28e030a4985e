// cp.async.bulk, with or without a tensor map, and the instructions that edit tensor maps.
#include "ptx/instructions/hopper/hopper.h"
#include "ptx/interpreter.h"

namespace {

constexpr u32 MAP_BYTES = 128;
constexpr u32 MOST_AXES = 5;

TensorMap& map_at(Warp& warp, int lane, const Address& address) {
  u8* bytes = reach(warp, lane, address.space, address.in_lane(warp, lane), MAP_BYTES, Access::UNWATCHED);
  return *reinterpret_cast<TensorMap*>(bytes);
}

// A box of a tensor in global memory, and its place in shared memory.
struct BoxCopy {
  TensorMap map;
  u32 corner[MOST_AXES] = {};
  u32 shared_start;
  bool is_load;

  u32 elements() const {
    u32 product = 1;
    for (u32 axis = 0; axis < map.rank; axis++) product *= map.box[axis];
    return product;
  }

  // Null for an element of the box that is outside the tensor.
  u8* global_element(Warp& warp, u32 number) const {
    u64 address = map.address;
    for (u32 axis = 0; axis < map.rank; axis++) {
      u32 position = corner[axis] + number % map.box[axis];
      if (position >= map.sizes[axis]) return nullptr;
      address += position * (axis ? map.strides[axis - 1] : u64(map.element_bytes));
      number /= map.box[axis];
    }
    return reach(warp, 0, Space::GLOBAL, address, map.element_bytes, Access::UNWATCHED);
  }

  void perform(Warp& warp) const {
    u32 size = map.element_bytes;
    for (u32 n = 0, count = elements(); n < count; n++) {
      u32 place = swizzled(shared_start + n * size, 16 << map.swizzle);
      u8* shared = reach(warp, 0, Space::SHARED, place, size, Access::UNWATCHED);
      if (u8* global = global_element(warp, n)) {
        is_load ? memcpy(shared, global, size) : memcpy(global, shared, size);
      } else if (is_load) {
        memset(shared, 0, size);
      }
    }
  }
};

// The operands: the target, the source, the size unless there is a map, and for a load its mbarrier.
bool decode_copy(Statement& s) {
  s.ignore({"async", "global", "shared::cta", "shared::cluster", "read", "1d", "2d", "3d", "4d", "5d"});
  if (s.take_one_of({"commit_group", "wait_group"}) >= 0) return s.does_nothing();
  bool has_map = s.take("tensor"), is_load = s.take("mbarrier::complete_tx::bytes");
  if (!is_load && !s.take("bulk_group")) return false;
  Address shared = s.address(is_load ? 0 : 1, Space::SHARED),
          global = s.address(is_load ? 1 : 0, Space::GENERIC);
  std::vector<Register> map_and_corner = s.operand(is_load ? 1 : 0).registers;
  Register size = has_map ? Register{SINK} : s.single(2);
  Address mbarrier = is_load ? s.address(has_map ? 2 : 3, Space::SHARED) : Address{};
  if (map_and_corner.size() > 1 + MOST_AXES) return false;

  return s.runs([=](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) {
      BoxCopy copy{.shared_start = u32(shared.in_lane(warp, lane)), .is_load = is_load};
      u32 bytes = has_map ? 0 : warp.read<u32>(size, lane);
      TensorMap row{.address = global.in_lane(warp, lane),
                    .sizes = {bytes},
                    .box = {bytes},
                    .rank = 1,
                    .element_bytes = 1};
      copy.map = has_map ? map_at(warp, lane, global) : row;
      for (size_t n = 1; n < map_and_corner.size(); n++)
        copy.corner[n - 1] = warp.read<u32>(map_and_corner[n], lane);
      bool is_aligned =
          copy.shared_start % (has_map ? 128 : 16) == 0 && copy.map.address % 16 == 0 && bytes % 16 == 0;
      require(is_aligned, MISALIGNED_ADDRESS, "a misaligned bulk copy");
      if (!is_load) {
        copy.perform(warp);
        continue;
      }
      u32 signalled = mbarrier.in_lane(warp, lane);
      warp.block->bulk_copies.emplace(signalled, [=, &warp] {
        copy.perform(warp);
        MBarrier::at(warp, signalled).update(0, -s64(copy.elements()) * copy.map.element_bytes);
      });
    }
  });
}

// The operands: the map, an axis for some fields, and the value.
bool decode_map_edit(Statement& s) {
  enum Field { ADDRESS, RANK, BOX, SIZE, STRIDE, ELEMENT_TYPE, SWIZZLE };
  Address address = s.address(0, s.take_space());
  int field = s.take_one_of({"global_address", "rank", "box_dim", "global_dim", "global_stride", "elemtype",
                             "swizzle_mode", "element_stride", "interleave_layout", "fill_mode"});
  Register ordinal = s.single(1), given = s.single(s.operands.size() - 1);
  return s.runs([=](Warp& warp, LaneMask mask) {
    constexpr u32 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2,
                                     4, 4, 8, 2, 4, 4};  // Not in CUtensorMapDataType's order.
    for (int lane : Lanes{mask}) {
      TensorMap& map = map_at(warp, lane, address);
      u64 axis = warp.read<u32>(ordinal, lane), value = warp.read_bits(given, lane);
      if (field == ADDRESS) map.address = value;
      if (field == RANK) map.rank = value + 1;
      if (field == BOX) map.box[axis] = value;
      if (field == SIZE) map.sizes[axis] = value;
      if (field == STRIDE) map.strides[axis] = value;
      if (field == ELEMENT_TYPE) map.element_bytes = ELEMENT_BYTES[value];
      if (field == SWIZZLE) map.swizzle = value;
    }
  });
}

bool decode_map_copy(Statement& s) {
  s.modifiers.clear();
  return s.runs(
      [to = s.address(0, Space::GLOBAL), from = s.address(1, Space::SHARED)](Warp& warp, LaneMask mask) {
        map_at(warp, first_lane(mask), to) = map_at(warp, first_lane(mask), from);
      });
}

}  // namespace

bool decode_bulk_copy(Statement& s) {
  bool is_copy = s.opcode == "cp" && s.take("bulk");
  if (!is_copy && s.opcode != "tensormap") return false;
  begin_hopper_statement(s);
  if (is_copy) return decode_copy(s);
  return s.take("cp_fenceproxy") ? decode_map_copy(s) : s.take("replace") && decode_map_edit(s);
}
