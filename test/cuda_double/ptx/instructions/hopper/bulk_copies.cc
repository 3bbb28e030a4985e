// cp.async.bulk, with or without a tensor map, and the instructions that edit tensor maps.
#include "ptx/instructions/hopper/hopper.h"
#include "ptx/interpreter.h"
#include "ptx/profile.h"

namespace {

constexpr u32 MAP_BYTES = 128;
constexpr u32 MOST_AXES = 5;
constexpr u32 PIECE = 16;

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

  Span in_shared() const { return {shared_start, elements() * map.element_bytes}; }

  // Calls `visit(first byte in the box, global address, bytes)` for what each line has inside the tensor.
  void for_each_line(auto visit) const {
    s64 first = s32(corner[0]), low = std::max<s64>(first, 0),
        high = std::min<s64>(first + map.box[0], map.sizes[0]);
    for (u32 line = 0, lines = elements() / map.box[0]; line < lines && low < high; line++) {
      u64 address = map.address + low * map.element_bytes;
      bool is_inside = true;
      for (u32 axis = 1, rest = line; axis < map.rank; rest /= map.box[axis++]) {
        u32 position = corner[axis] + rest % map.box[axis];
        is_inside &= position < map.sizes[axis];
        address += position * map.strides[axis - 1];
      }
      if (is_inside)
        visit((line * map.box[0] + low - first) * map.element_bytes, address,
              (high - low) * map.element_bytes);
    }
  }

  void perform(Warp& warp) const {
    Span span = in_shared();
    u8* start = warp.block->shared.reach(span.address, span.size, 0, Access::UNWATCHED);
    if (is_load) memset(start, 0, span.size);
    for_each_line([&](u32 offset, u64 address, u32 bytes) {
      for (u32 done = 0; done < bytes; done += PIECE) {
        u8* shared = start + s32(swizzled(shared_start + offset + done, PIECE << map.swizzle) - shared_start);
        u32 size = std::min(PIECE, bytes - done);
        u8* global =
            warp.block->global.reach(address + done, size, is_load ? Access::READ : Access::WRITE, shared);
        is_load ? memcpy(shared, global, size) : memcpy(global, shared, size);
      }
    });
  }

  // What cuTensorMapEncodeTiled would refuse, and what the copy engine faults on.
  void require_valid(bool has_map) const {
    u32 line = map.box[0] * map.element_bytes, span = PIECE << map.swizzle;
    u64 bits = map.address | line | corner[0] * map.element_bytes;
    for (u32 axis = 0; axis < map.rank; axis++) {
      bits |= axis ? map.strides[axis - 1] : 0;
      require(map.sizes[axis] && map.box[axis] && (!has_map || map.box[axis] <= 256), LAUNCH_FAILED,
              "a tensor map with an empty axis, or too long a box");
    }
    u32 alignment = !has_map ? PIECE : map.swizzle ? 8 * span : 128;
    require(bits % PIECE == 0 && shared_start % alignment == 0, MISALIGNED_ADDRESS, "a misaligned bulk copy");
    require(!map.swizzle || line == span, LAUNCH_FAILED,
            "not implemented: a line that is not the swizzle's span");
  }

  void profile(Warp& warp) const {
    profile_streamed(warp, in_shared().size);
    for_each_line([&](u32, u64 address, u32 bytes) { profile_copied(warp, address, bytes); });
  }
};

// The operands: the target, the source, the size unless there is a map, and for a load its mbarrier.
bool decode_copy(Statement& s) {
  s.ignore({"async", "global", "shared::cta", "shared::cluster", "read", "1d", "2d", "3d", "4d", "5d"});
  if (int control = s.take_one_of({"commit_group", "wait_group"}); control >= 0) {
    auto groups_of = [](Warp& warp, int lane) -> AsyncGroups& { return warp.bulk_stores[lane]; };
    return decode_group_control(s, control == 0, Instruction::PLAIN, groups_of);
  }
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
      require(!has_map || !warp.block->unacquired_maps.contains(global.in_lane(warp, lane)), LAUNCH_FAILED,
              "uses a tensor map with no proxy fence since it was written");
      require(!has_map || copy.map.rank + 1 == map_and_corner.size(), LAUNCH_FAILED,
              "a tensor map of another rank");
      copy.require_valid(has_map);
      if (warp.block->is_profiled) copy.profile(warp);
      Ordering* ordering = ordering_of(warp);
      warp.block->shared.reach_async(copy.in_shared());
      if (!is_load) {
        warp.bulk_stores[lane].start_reading(ordering, warp.number(), copy.in_shared());
        copy.perform(warp);
        continue;
      }
      u32 signalled = mbarrier.in_lane(warp, lane);
      if (ordering) ordering->start_async_write(warp.number(), copy.in_shared());
      warp.block->bulk_copies.emplace(signalled, [=, &warp] {
        copy.perform(warp);
        if (ordering) ordering->finish_async_write(signalled, copy.in_shared());
        MBarrier::update(warp, signalled, 0, -s64(copy.in_shared().size));
      });
    }
  });
}

// The operands: the map, an axis for some fields, and the value.
bool decode_map_edit(Statement& s) {
  enum Field { ADDRESS, RANK, BOX, SIZE, STRIDE, ELEMENT_TYPE, SWIZZLE, ELEMENT_STRIDE };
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
      require(field < ELEMENT_STRIDE || value == (field == ELEMENT_STRIDE), LAUNCH_FAILED,
              "not implemented: element strides, interleaving, or NaN as the fill");
      if (address.space != Space::SHARED) warp.block->unacquired_maps.insert(address.in_lane(warp, lane));
    }
  });
}

bool decode_map_copy(Statement& s) {
  s.modifiers.clear();
  return s.runs(
      [to = s.address(0, Space::GLOBAL), from = s.address(1, Space::SHARED)](Warp& warp, LaneMask mask) {
        map_at(warp, first_lane(mask), to) = map_at(warp, first_lane(mask), from);
        warp.block->unacquired_maps.insert(to.in_lane(warp, first_lane(mask)));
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
