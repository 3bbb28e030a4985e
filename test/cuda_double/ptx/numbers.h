// PTX's types as C++ types, and their bit patterns.
#pragma once

#include <bit>
#include <cmath>
#include <limits>
#include <type_traits>

#include "common.h"

struct F16 {
  u16 bits;
};
struct BF16 {
  u16 bits;
};

template <class T>
constexpr bool is_half = std::is_same_v<T, F16> || std::is_same_v<T, BF16>;

// What a value of the type is computed in.
template <class T>
using Number = std::conditional_t<is_half<T>, float, T>;

// What a value of the type takes up in a register.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;

// Ignores the bits beyond the type's.
template <class T>
Number<T> from_bits(Bits<T> bits) {
  if constexpr (std::is_same_v<T, BF16>) {
    return std::bit_cast<float>(bits << 16);
  } else if constexpr (std::is_same_v<T, F16>) {
    return std::bit_cast<_Float16>(u16(bits));
  } else if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(bits);
  } else {
    return T(bits);
  }
}

// Rounds to the nearest. NaNs become the device's one NaN, except in f64.
template <class T>
Bits<T> to_bits(auto value) {
  if constexpr (std::is_same_v<T, BF16>) {
    u32 bits = std::bit_cast<u32>(float(value));
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else if constexpr (std::is_same_v<T, F16>) {
    return value != value ? 0x7fff : std::bit_cast<u16>(_Float16(value));
  } else if constexpr (std::is_same_v<T, float>) {
    return value != value ? 0x7fffffff : std::bit_cast<u32>(float(value));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<u64>(double(value));
  } else {
    return Bits<T>(T(value));
  }
}

template <class T>
T flush_subnormal(T x) {
  return std::abs(x) < std::numeric_limits<T>::min() ? std::copysign(T(0), x) : x;
}

constexpr u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }
