// How a warp's registers hold the operands of the tensor cores.
//
// See "Matrix Fragments for mma.m16n8k16" in the PTX manual. A lane's groupID is lane / 4, and its
// threadID_in_group is lane % 4.
#pragma once

#include "ptx/statement.h"

struct TF32 {
  u32 bits;
};

template <class T>
constexpr int PER_WORD = 4 / sizeof(T);

// The conversion from f16 in a form that can be vectorised.
inline float widen_f16(u32 bits) {
  constexpr u32 EXPONENT = 0x7c00, REBIAS = (127 - 15) << 23;
  u32 exponent = bits & EXPONENT, shifted = (bits & 0x7fff) << 13;
  u32 normal = shifted + (exponent == EXPONENT ? 2 * REBIAS : REBIAS);
  u32 subnormal = std::bit_cast<u32>(s32(bits & 0x3ff) * 0x1p-24f);
  return std::bit_cast<float>((exponent ? normal : subnormal) | (bits & 0x8000) << 16);
}

// Element `n` of a word of operands.
template <class T>
float element_of(u32 word, int n) {
  if constexpr (std::is_same_v<T, TF32>) return from_bits<float>(word & ~0x1fff);
  return std::is_same_v<T, F16> ? widen_f16(word >> 16 * n) : from_bits<BF16>(word >> 16 * n);
}

// What one register holds: eight rows of the left operand, or eight columns of the right, four words deep.
template <class T>
struct Tile {
  static constexpr int DEPTH = 4 * PER_WORD<T>;
  float elements[8 * DEPTH];

  void read(const Warp& warp, Register from) {
    Row words = warp.rows[from.row];
    for (int lane = 0; lane < WARP_SIZE; lane++) {
      elements[lane * PER_WORD<T>] = element_of<T>(words.lanes[lane], 0);
      if constexpr (PER_WORD<T> == 2) elements[lane * 2 + 1] = element_of<T>(words.lanes[lane], 1);
    }
  }

  float& at(int line, int k) { return elements[line * DEPTH + k]; }
};

// The 16 rows of the left operand.
template <class T>
struct LeftMatrix {
  Tile<T> tiles[4];

  void read(const Warp& warp, const std::vector<Register>& registers) {
    for (size_t n = 0; n < registers.size(); n++) tiles[n].read(warp, registers[n]);
  }

  float& at(u32 row, u32 k) {
    return tiles[k / Tile<T>::DEPTH * 2 + row / 8].at(row % 8, k % Tile<T>::DEPTH);
  }
};

// Calls `visit<T>()` for F16, BF16 or TF32.
bool with_operand_type(Type type, auto visit) {
  if (type.element == Type::HALF) return visit.template operator()<F16>();
  if (type.element == Type::BFLOAT) return visit.template operator()<BF16>();
  return type.element == Type::TF32 && visit.template operator()<TF32>();
}

// Where a lane's nth sum lies in the 16 rows of the result.
inline int sum_row(int n, int lane) { return lane / 4 + n / 2 % 2 * 8; }
inline int sum_column(int n, int lane) { return n / 4 * 8 + lane % 4 * 2 + n % 2; }

inline void require_whole_warp(LaneMask mask) {
  require(mask == ALL_LANES, LAUNCH_FAILED, "needs all 32 lanes");
}
