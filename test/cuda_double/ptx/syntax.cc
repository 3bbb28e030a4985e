#include "ptx/syntax.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "ptx/types.h"

std::optional<Type> type_named(const std::string& name) {
  static const auto& types = *new std::map<std::string, Type>{
      {"pred", {Type::PRED, 4}},
      {"b1024", {Type::OPAQUE, 128}},
      {"b8", {Type::U8, 1}},
      {"u8", {Type::U8, 1}},
      {"b16", {Type::U16, 2}},
      {"u16", {Type::U16, 2}},
      {"b32", {Type::U32, 4}},
      {"u32", {Type::U32, 4}},
      {"b64", {Type::U64, 8}},
      {"u64", {Type::U64, 8}},
      {"s8", {Type::S8, 1}},
      {"s16", {Type::S16, 2}},
      {"s32", {Type::S32, 4}},
      {"s64", {Type::S64, 8}},
      {"f16", {Type::HALF, 2}},
      {"bf16", {Type::BFLOAT, 2}},
      {"tf32", {Type::TF32, 4}},
      {"f32", {Type::F32, 4}},
      {"f64", {Type::F64, 8}},
      {"f32x2", {Type::F32, 4, true}},
      {"u16x2", {Type::U16, 2, true}},
      {"s16x2", {Type::S16, 2, true}},
      {"f16x2", {Type::HALF, 2, true}},
      {"bf16x2", {Type::BFLOAT, 2, true}},
  };
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string> split(const std::string& text, const char* separators) {
  std::vector<std::string> parts;
  size_t start = text.find_first_not_of(separators);
  while (start != std::string::npos) {
    size_t end = text.find_first_of(separators, start);
    parts.push_back(text.substr(start, end - start));
    start = text.find_first_not_of(separators, end);
  }
  return parts;
}

std::string take_until(const std::string& text, size_t& at, char end) {
  size_t start = at, stop = text.find(end, at);
  if (stop == std::string::npos)
    fail(INVALID_PTX, std::string("no ") + end + " after " + text.substr(at, 80));
  at = stop + 1;
  return text.substr(start, stop - start);
}

u64 parse_number(const std::string& text) {
  bool is_float = text.size() > 2 && text[0] == '0' && strchr("fFdD", text[1]);
  if (is_float) return strtoull(text.c_str() + 2, nullptr, 16);
  require(text.find('.') == std::string::npos, INVALID_PTX, "not implemented: a decimal constant");
  return strtoull(text.c_str(), nullptr, 0);
}

u32 Variable::append_to(u32& segment_bytes) const {
  u32 offset = (segment_bytes + alignment - 1) / alignment * alignment;
  segment_bytes = offset + bytes;
  return offset;
}

Variable parse_variable(const std::string& declaration) {
  Variable variable;
  auto words = split(declaration.substr(0, declaration.find('=')), SPACES);
  // A pointer's .align is that of what it points to.
  bool is_pointer = std::count(words.begin(), words.end(), ".ptr");
  for (size_t n = 0; n + 1 < words.size(); n++) {
    if (words[n] == ".align" && !is_pointer) variable.alignment = parse_number(words[n + 1]);
    if (auto type = type_named(words[n].substr(1))) variable.element_bytes = type->bytes();
  }
  if (!variable.element_bytes) fail(INVALID_PTX, "not a declaration: " + declaration);

  auto name_and_sizes = split(words.back(), "[]");
  variable.name = name_and_sizes[0];
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  variable.has_no_size = words.back().ends_with("[]");
  variable.bytes = variable.element_bytes;
  for (size_t n = 1; n < name_and_sizes.size(); n++) variable.bytes *= parse_number(name_and_sizes[n]);
  return variable;
}
