// Logic, and operations on the bits and bytes of a word.
#include <algorithm>

#include "ptx/statement.h"

namespace {

u32 look_up_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

// Each nibble of the selectors picks one of eight bytes, or with its top bit that byte's sign.
u32 permute_bytes(u32 low, u32 high, u32 selectors) {
  u64 both = u64(high) << 32 | low;
  u32 result = 0;
  for (int n = 0; n < 4; n++) {
    u32 selector = selectors >> 4 * n;
    u8 byte = both >> 8 * (selector & 7);
    result |= u32(u8(selector & 8 ? s8(byte) >> 7 : byte)) << 8 * n;
  }
  return result;
}

bool decode_funnel_shift(Statement& s) {
  bool is_left = s.take_one_of({"r", "l"}) == 1, clamps = s.take_one_of({"wrap", "clamp"}) == 1;
  return s.computes<u32, u32, u32, u32>([=](u32 low, u32 high, u32 amount) {
    u64 both = u64(high) << 32 | low;
    amount = clamps ? std::min(amount, 32u) : amount % 32;
    return is_left ? both << amount >> 32 : both >> amount;
  });
}

template <class T>
constexpr u32 WIDTH = 8 * sizeof(T);

// What is left once every bit has been shifted out to the right.
template <class T>
T sign_fill(T value) {
  return value < 0 ? -1 : 0;
}

template <class T>
T extract_field(T value, u8 start, u8 length) {
  if (!length) return 0;
  if (start >= WIDTH<T>) return sign_fill(value);
  u32 above = WIDTH<T> - std::min<u32>(start + length, WIDTH<T>);
  return T(u64(value) << above) >> (above + start);
}

template <class T>
T insert_field(T field, T into, u8 start, u8 length) {
  if (start >= WIDTH<T>) return into;
  u64 place = low_bits(length) << start;
  return (into & ~place) | (u64(field) << start & place);
}

template <class T>
T reverse_bits(T value) {
  T result = 0;
  for (u32 n = 0; n < WIDTH<T>; n++) result |= (value >> n & 1) << (WIDTH<T> - 1 - n);
  return result;
}

// The instructions that have only .b types.
template <class T>
bool decode_unsigned(Statement& s) {
  const std::string& op = s.opcode;
  if (op == "and") return s.computes<T, T, T>([](T a, T b) { return a & b; });
  if (op == "or") return s.computes<T, T, T>([](T a, T b) { return a | b; });
  if (op == "xor") return s.computes<T, T, T>([](T a, T b) { return a ^ b; });
  if (op == "not") return s.computes<T, T>([](T a) { return ~a; });
  if (op == "shl")
    return s.computes<T, T, u32>([](T a, u32 n) { return n < WIDTH<T> ? T(a << n % WIDTH<T>) : T(0); });
  if (op == "popc") return s.computes<u32, T>([](T a) { return std::popcount(a); });
  if (op == "clz") return s.computes<u32, T>([](T a) { return std::countl_zero(a); });
  if (op == "brev") return s.computes<T, T>(reverse_bits<T>);
  if (op == "bfi") return s.computes<T, T, T, u8, u8>(insert_field<T>);
  return false;
}

template <class T>
bool decode_typed(Statement& s) {
  if (s.opcode == "shr") {
    return s.computes<T, T, u32>(
        [](T a, u32 n) { return n < WIDTH<T> ? T(a >> n % WIDTH<T>) : sign_fill(a); });
  }
  if (s.opcode == "bfe") return s.computes<T, T, u8, u8>(extract_field<T>);
  return decode_unsigned<std::make_unsigned_t<T>>(s);
}

}  // namespace

bool decode_bitwise(Statement& s) {
  if (s.types.size() != 1 || !s.type().is_integer() || s.type().is_pair) return false;
  if (s.opcode == "lop3") return s.computes<u32, u32, u32, u32, u32>(look_up_truth_table);
  if (s.opcode == "prmt")
    return s.computes<u32, u32, u32, u32>([](auto... words) { return permute_bytes(words...); });
  if (s.opcode == "shf") return decode_funnel_shift(s);
  bool is_known = false;
  with_integer_type(s.type(), [&]<class T>() {
    if constexpr (sizeof(T) > 1) is_known = decode_typed<T>(s);
  });
  return is_known;
}
