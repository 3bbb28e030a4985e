// The type suffixes of PTX, such as .s32 and .f16x2.
#pragma once

#include <optional>

#include "ptx/numbers.h"

struct Type {
  enum Element { PRED, U8, U16, U32, U64, S8, S16, S32, S64, HALF, BFLOAT, TF32, F32, F64, OPAQUE };

  Element element;
  u32 element_bytes;
  bool is_pair = false;

  u32 bytes() const { return is_pair ? 2 * element_bytes : element_bytes; }
  bool is_integer() const { return element <= S64; }
  bool is_signed() const { return element >= S8 && element <= S64; }
};

std::optional<Type> type_named(const std::string& name);

// Each of these calls `visit<T>()`, with the C++ type of an element.

void with_integer_type(Type type, auto visit) {
  switch (type.element) {
    case Type::U8:
      return visit.template operator()<u8>();
    case Type::U16:
      return visit.template operator()<u16>();
    case Type::PRED:
    case Type::U32:
      return visit.template operator()<u32>();
    case Type::U64:
      return visit.template operator()<u64>();
    case Type::S8:
      return visit.template operator()<s8>();
    case Type::S16:
      return visit.template operator()<s16>();
    case Type::S32:
      return visit.template operator()<s32>();
    case Type::S64:
      return visit.template operator()<s64>();
    default:
      fail(INVALID_PTX, "not an integer type");
  }
}

void with_float_type(Type type, auto visit) {
  switch (type.element) {
    case Type::HALF:
      return visit.template operator()<F16>();
    case Type::BFLOAT:
      return visit.template operator()<BF16>();
    case Type::TF32:
    case Type::F32:
      return visit.template operator()<float>();
    case Type::F64:
      return visit.template operator()<double>();
    default:
      fail(INVALID_PTX, "not a floating-point type");
  }
}

void with_type(Type type, auto visit) {
  type.is_integer() ? with_integer_type(type, visit) : with_float_type(type, visit);
}
