// Floating-point arithmetic. It rounds to the nearest, and the approximate instructions are not approximate.
#include "ptx/statement.h"

namespace {

// Prefers a number to a NaN, and -0 to 0.
template <class N>
N least(N a, N b) {
  bool takes_a = (b != b) | (a < b) | ((a == b) & (std::copysign(N(1), a) < 0));
  return takes_a ? a : b;
}

template <class T>
bool decode_extreme(Statement& s) {
  using N = Number<T>;
  bool keeps_nan = s.take("NaN");
  N sign = s.opcode == "min" ? 1 : -1;
  return s.computes_elements<T, 2>([=](N a, N b) {
    N extreme = sign * least(sign * a, sign * b);
    return keeps_nan & ((a != a) | (b != b)) ? std::numeric_limits<N>::quiet_NaN() : extreme;
  });
}

template <class T>
bool decode_function(Statement& s) {
  using N = Number<T>;
  bool flushes = s.take_one_of({"approx", "full"}) >= 0 && s.take("ftz");
  auto flushed = [=](N x) { return flushes ? flush_subnormal(x) : x; };
  if (s.opcode == "div")
    return s.computes_elements<T, 2>([=](N a, N b) { return flushed(flushed(a) / flushed(b)); });

  const std::pair<const char*, N (*)(N)> FUNCTIONS[] = {
      {"rcp", [](N x) { return 1 / x; }},
      {"sqrt", [](N x) { return std::sqrt(x); }},
      {"rsqrt", [](N x) { return 1 / std::sqrt(x); }},
      {"ex2", [](N x) { return std::exp2(x); }},
      {"lg2", [](N x) { return std::log2(x); }},
      {"tanh", [](N x) { return std::tanh(x); }},
      {"sin", [](N x) { return std::sin(x); }},
      {"cos", [](N x) { return std::cos(x); }},
  };
  for (auto& [name, function] : FUNCTIONS) {
    if (s.opcode != name) continue;
    return s.computes_elements<T, 1>([=, function = function](N x) { return flushed(function(flushed(x))); });
  }
  return false;
}

template <class T>
bool decode_typed(Statement& s) {
  using N = Number<T>;
  const std::string& op = s.opcode;
  if (op == "add") return s.computes_elements<T, 2>([](N a, N b) { return a + b; });
  if (op == "sub") return s.computes_elements<T, 2>([](N a, N b) { return a - b; });
  if (op == "mul") return s.computes_elements<T, 2>([](N a, N b) { return a * b; });
  if (op == "fma" || op == "mad") {
    // In f32, the sum of halves would be rounded twice.
    using Exact = std::conditional_t<is_half<T>, double, T>;
    return s.computes_elements<T, 3>([](Exact a, Exact b, Exact c) { return std::fma(a, b, c); });
  }
  if (op == "neg") return s.computes_elements<T, 1>([](N a) { return -a; });
  if (op == "abs") return s.computes_elements<T, 1>([](N a) { return std::abs(a); });
  if (op == "copysign") return s.computes<T, T, T>([](N sign, N size) { return std::copysign(size, sign); });
  if (op == "min" || op == "max") return decode_extreme<T>(s);
  return decode_function<T>(s);
}

// As in add.f32.f16: the last source is an f32, and the others are halves.
template <class Half>
bool decode_mixed_precision(Statement& s) {
  if (s.opcode == "add") return s.computes<float, Half, float>([](float a, float b) { return a + b; });
  if (s.opcode == "sub") return s.computes<float, Half, float>([](float a, float b) { return a - b; });
  if (s.opcode != "fma") return false;
  return s.computes<float, Half, Half, float>([](float a, float b, float c) { return std::fma(a, b, c); });
}

}  // namespace

bool decode_float_arithmetic(Statement& s) {
  if (s.types.empty() || s.type().is_integer()) return false;
  s.ignore({"rn"});
  if (s.types.size() == 2 && s.type().element == Type::F32) {
    if (s.type(1).element == Type::HALF) return decode_mixed_precision<F16>(s);
    if (s.type(1).element == Type::BFLOAT) return decode_mixed_precision<BF16>(s);
  }
  bool is_known = false;
  if (s.types.size() == 1) with_float_type(s.type(), [&]<class T>() { is_known = decode_typed<T>(s); });
  return is_known;
}
