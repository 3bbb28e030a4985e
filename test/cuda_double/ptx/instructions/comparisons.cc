// setp. Only the lowest bit of a predicate's register counts.
#include "ptx/statement.h"

namespace {

enum Outcome : u32 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

// The outcomes for which the statement's comparison holds.
u32 take_comparison(Statement& s) {
  constexpr std::pair<const char*, u32> COMPARISONS[] = {
      {"eq", EQUAL},
      {"ne", LESS | GREATER},
      {"lt", LESS},
      {"le", LESS | EQUAL},
      {"gt", GREATER},
      {"ge", GREATER | EQUAL},
      {"lo", LESS},
      {"ls", LESS | EQUAL},
      {"hi", GREATER},
      {"hs", GREATER | EQUAL},
      {"num", LESS | EQUAL | GREATER},
      {"nan", UNORDERED},
  };
  for (auto [name, outcomes] : COMPARISONS) {
    if (s.take(name)) return outcomes;
    if (s.take(name + std::string("u"))) return outcomes | UNORDERED;
  }
  fail(INVALID_PTX, "an unknown comparison");
}

template <class T>
void decode_typed(Statement& s) {
  using N = Number<T>;
  auto holds = [wanted = take_comparison(s)](N a, N b) -> u32 {
    u32 outcome = (a < b) * LESS | (a == b) * EQUAL | (a > b) * GREATER | ((a != a) | (b != b)) * UNORDERED;
    return (wanted & outcome) != 0;
  };

  if (const auto& results = s.operand(0).registers; results.size() == 2) {
    // The second result is that of the high halves of pairs, or else the opposite of the first.
    Register first = results[0], second = results[1], left = s.single(1, sizeof(T)),
             right = s.single(2, sizeof(T));
    s.runs([=, is_pair = s.type().is_pair](Warp& warp, LaneMask mask) {
      for (int lane : Lanes{mask}) {
        u64 a = warp.read_bits(left, lane), b = warp.read_bits(right, lane);
        bool result = holds(from_bits<T>(a), from_bits<T>(b));
        warp.write_bits(first, lane, result);
        warp.write_bits(second, lane,
                        is_pair ? holds(from_bits<T>(a >> 16), from_bits<T>(b >> 16)) : !result);
      }
    });
  } else if (int joining = s.take_one_of({"and", "or", "xor"}); joining >= 0) {
    constexpr u32 TRUTH_TABLES[] = {0b1000, 0b1110, 0b0110};
    u32 table = TRUTH_TABLES[joining], negation = s.operand(3).is_negated;
    s.computes<u32, T, T, u32>(
        [=](N a, N b, u32 other) { return table >> (2 * holds(a, b) + ((other ^ negation) & 1)) & 1; });
  } else {
    s.computes<u32, T, T>(holds);
  }
}

}  // namespace

bool decode_comparison(Statement& s) {
  if (s.opcode != "setp" || s.type().element_bytes == 1) return false;
  with_type(s.type(), [&]<class T>() {
    if constexpr (sizeof(T) > 1) decode_typed<T>(s);
  });
  return true;
}
