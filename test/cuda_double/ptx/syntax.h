// The small pieces of PTX's text: words, numbers and declarations.
#pragma once

#include <vector>

#include "common.h"

constexpr const char* SPACES = " \t\r\n";

// The non-empty parts between any of the separators.
std::vector<std::string> split(const std::string& text, const char* separators);

// The text from `at` up to `end`, which must be there. Moves `at` past both.
std::string take_until(const std::string& text, size_t& at, char end);

// The bits of an integer, or of a float written as 0f... or 0d...
u64 parse_number(const std::string& text);

struct Variable {
  std::string name;
  u32 bytes = 0;
  u32 element_bytes = 0;
  u32 alignment = 1;
  bool has_no_size = false;  // As dynamic shared memory has none.

  // Puts it at the end of a segment, which grows. Returns its offset.
  u32 append_to(u32& segment_bytes) const;
};

// As in ".shared .align 16 .b8 name[64]".
Variable parse_variable(const std::string& declaration);
