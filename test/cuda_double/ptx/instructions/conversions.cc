// cvt.
#include "ptx/statement.h"

namespace {

using Rounding = double (*)(double);

// Null if the statement does not round to a whole number.
Rounding take_rounding(Statement& s) {
  s.ignore({"rn"});
  if (s.take("rni")) return [](double x) { return std::nearbyint(x); };
  if (s.take("rzi")) return [](double x) { return std::trunc(x); };
  if (s.take("rmi")) return [](double x) { return std::floor(x); };
  if (s.take("rpi")) return [](double x) { return std::ceil(x); };
  return nullptr;
}

// A NaN becomes 0, or the top bit if either type has 64.
template <class To>
To saturated(double x, bool is_from_f64) {
  using Range = std::numeric_limits<To>;
  if (x != x) return sizeof(To) == 8 || is_from_f64 ? To(1ull << (8 * sizeof(To) - 1)) : 0;
  return x <= Range::min() ? Range::min() : x >= double(Range::max()) ? Range::max() : To(x);
}

template <class To, class From>
bool decode_typed(Statement& s, Rounding round) {
  if constexpr (!std::is_integral_v<From> && std::is_integral_v<To>) {
    return round &&
           s.computes<To, From>([=](double x) { return saturated<To>(round(x), sizeof(From) == 8); });
  } else {
    if constexpr (!std::is_integral_v<From> && std::is_same_v<To, From>) {
      if (round) return s.computes<To, From>(round);
    }
    return !round && s.computes<To, From>([](Number<From> x) { return x; });
  }
}

template <class Half>
bool decode_into_pair(Statement& s) {
  return s.computes<u32, float, float>(
      [](float high, float low) { return to_bits<Half>(high) << 16 | to_bits<Half>(low); });
}

// To the nearest, with ties away from zero.
u32 round_to_tf32(u32 bits) {
  constexpr u32 EXPONENT = 0x7f800000, DROPPED = 0x1fff;
  return (bits & EXPONENT) == EXPONENT ? bits : (bits + (DROPPED + 1) / 2) & ~DROPPED;
}

}  // namespace

bool decode_conversion(Statement& s) {
  if (s.opcode != "cvt") return false;
  Type to = s.type(0), from = s.type(1);
  if (to.element == Type::TF32)
    return s.take("rna") && s.computes<u32, u32>([](u32 bits) { return round_to_tf32(bits); });
  Rounding round = take_rounding(s);
  if (to.is_pair) {
    if (round || from.element != Type::F32) return false;
    return to.element == Type::HALF ? decode_into_pair<F16>(s)
                                    : to.element == Type::BFLOAT && decode_into_pair<BF16>(s);
  }
  bool is_known = false;
  with_type(to, [&]<class To>() {
    with_type(from, [&]<class From>() { is_known = decode_typed<To, From>(s, round); });
  });
  return is_known;
}
