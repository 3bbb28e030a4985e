// atom, and red, which has no result. Lanes take their turns in order.
#include "ptx/statement.h"

namespace {

enum Operation { ADD, MIN, MAX, EXCHANGE, COMPARE_AND_SWAP };

template <class T>
u64 updated(int operation, u64 old_bits, u64 given_bits, u64 swapped_in) {
  Number<T> old = from_bits<T>(old_bits), given = from_bits<T>(given_bits);
  switch (operation) {
    case ADD:
      if constexpr (std::is_same_v<T, float>) {
        return to_bits<T>(flush_subnormal(flush_subnormal(old) + flush_subnormal(given)));
      }
      return to_bits<T>(old + given);
    case MIN:
      return given < old ? given_bits : old_bits;
    case MAX:
      return given > old ? given_bits : old_bits;
    case EXCHANGE:
      return given_bits;
    default:
      return old == given ? swapped_in : old_bits;
  }
}

}  // namespace

bool decode_atomic(Statement& s) {
  if (s.opcode != "atom" && s.opcode != "red") return false;
  int operation = s.take_one_of({"add", "min", "max", "exch", "cas"});
  if (operation < 0 || s.type().is_pair) return false;
  Space space = s.take_space();
  s.kernel.syncs_blocks |= s.take_one_of({"acquire", "release", "acq_rel"}) >= 0 && space != Space::SHARED;
  s.ignore({"relaxed", "gpu", "sys", "cta"});

  u32 size = s.type().bytes(), results = s.opcode == "atom";
  Register result = results ? s.single(0, size) : Register{SINK};
  Address address = s.address(results, space);
  Register given = s.single(results + 1, size);
  Register swapped_in = operation == COMPARE_AND_SWAP ? s.single(results + 2, size) : Register{SINK};
  u64 (*update)(int, u64, u64, u64) = nullptr;
  with_type(s.type(), [&]<class T>() { update = updated<T>; });

  return s.runs([=](Warp& warp, LaneMask mask) {
    for (int lane : Lanes{mask}) {
      u8* bytes = reach(warp, lane, space, address.in_lane(warp, lane), size, Access::UNWATCHED);
      u64 old = 0;
      memcpy(&old, bytes, size);
      u64 fresh = update(operation, old, warp.read_bits(given, lane), warp.read_bits(swapped_in, lane));
      memcpy(bytes, &fresh, size);
      warp.write_bits(result, lane, old);
    }
  });
}
