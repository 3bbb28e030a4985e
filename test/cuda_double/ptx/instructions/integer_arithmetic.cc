// Integer arithmetic, which wraps.
#include "ptx/statement.h"

namespace {

template <class T>
using TwiceAsWide = std::conditional_t<
    sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, s32, u32>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, s64, u64>,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>>>;

// mul, or mad with its third operand.
template <class Result, class T>
bool computes_product(Statement& s, auto product) {
  if (s.opcode == "mul") return s.computes<Result, T, T>(product);
  return s.computes<Result, T, T, Result>([=](T a, T b, Result c) { return product(a, b) + c; });
}

template <class T>
bool decode_product(Statement& s) {
  using Wide = TwiceAsWide<T>;
  if (s.take("lo")) return computes_product<T, T>(s, [](T a, T b) { return T(a * b); });
  if (s.take("hi"))
    return computes_product<T, T>(s, [](T a, T b) { return T(Wide(a) * b >> 8 * sizeof(T)); });
  if constexpr (sizeof(T) < 8) {
    if (s.take("wide")) return computes_product<Wide, T>(s, [](T a, T b) { return Wide(a) * b; });
  }
  return false;
}

// Dividing by zero gives all ones, and nothing traps.
template <class T>
T quotient(T a, T b) {
  if (b == 0) return -1;
  return std::is_signed_v<T> && b == T(-1) ? -a : a / b;
}

template <class T>
T remainder_of(T a, T b) {
  if (b == 0) return -1;
  return std::is_signed_v<T> && b == T(-1) ? 0 : a % b;
}

template <class T>
bool decode_typed(Statement& s) {
  const std::string& op = s.opcode;
  if (op == "add") return s.computes_elements<T, 2>([](T a, T b) { return a + b; });
  if (op == "sub") return s.computes_elements<T, 2>([](T a, T b) { return a - b; });
  if (op == "min") return s.computes_elements<T, 2>([](T a, T b) { return a < b ? a : b; });
  if (op == "max") return s.computes_elements<T, 2>([](T a, T b) { return a < b ? b : a; });
  if (s.type().is_pair) return false;
  if (op == "mul" || op == "mad") return decode_product<T>(s);
  if (op == "div") return s.computes<T, T, T>([](T a, T b) { return quotient(a, b); });
  if (op == "rem") return s.computes<T, T, T>([](T a, T b) { return remainder_of(a, b); });
  if (op == "neg") return s.computes<T, T>([](T a) { return -a; });
  if (op == "abs") return s.computes<T, T>([](T a) { return a < 0 ? -a : a; });
  return false;
}

}  // namespace

bool decode_integer_arithmetic(Statement& s) {
  if (s.types.size() != 1 || !s.type().is_integer()) return false;
  bool is_known = false;
  with_integer_type(s.type(), [&]<class T>() {
    if constexpr (sizeof(T) > 1) is_known = decode_typed<T>(s);
  });
  return is_known;
}
