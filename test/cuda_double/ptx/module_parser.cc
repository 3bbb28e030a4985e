// Parses what a module has outside its kernels: its target and its variables.
#include <cstring>

#include "allocations.h"
#include "ptx/interpreter.h"
#include "ptx/kernel_parser.h"

namespace {

using std::string;

// What follows this is a comment to a real driver, and code to the double.
constexpr std::string_view ONLY_FOR_THE_DOUBLE = "//double:";

string without_comments(const string& source) {
  string text;
  for (string line : split(source, "\n")) {
    if (size_t at = line.find(ONLY_FOR_THE_DOUBLE); at != string::npos)
      line.erase(at, ONLY_FOR_THE_DOUBLE.size());
    text += line.substr(0, line.find("//")) + "\n";
  }
  return text;
}

// As in ".target sm_90a, debug".
void parse_target(const string& line, Program& program) {
  auto words = split(line, " \t,");
  require(words.size() > 1 && words[1].starts_with("sm_"), INVALID_PTX, "an unknown .target");
  program.arch = atoi(words[1].c_str() + strlen("sm_"));
  program.is_arch_specific = words[1].ends_with('a');
}

u64 allocate_global(const Variable& variable, const string& declaration, int device) {
  const Allocation& allocation = allocate(variable.bytes, Allocation::DEVICE, device);
  memset(allocation.bytes, 0, variable.bytes);
  size_t equals = declaration.find('=');
  auto values = split(equals == string::npos ? "" : declaration.substr(equals), "={}, \n\t");
  require(values.size() * variable.element_bytes <= variable.bytes, INVALID_PTX, "too many initial values");
  for (size_t n = 0; n < values.size(); n++) {
    u64 bits = parse_number(values[n]);
    memcpy(allocation.bytes + n * variable.element_bytes, &bits, variable.element_bytes);
  }
  return allocation.start;
}

}  // namespace

Program parse_ptx(const string& source, int device) {
  string text = without_comments(source);
  Program program;
  ModuleNames names;
  size_t at = 0;
  while ((at = text.find_first_not_of(SPACES, at)) != string::npos) {
    string line = text.substr(at, text.find('\n', at) - at);
    auto mentions = [&](const char* word) { return line.find(word) != string::npos; };
    if (line.starts_with(".section")) break;  // Only debugging information follows.
    if (line.starts_with(".target")) {
      parse_target(take_until(text, at, '\n'), program);
    } else if (line.starts_with(".version") || line.starts_with(".address_size") ||
               line.starts_with(".file")) {
      take_until(text, at, '\n');
    } else if (mentions(".entry")) {
      auto kernel = parse_kernel(text, at, names);
      program.kernels[kernel->name] = kernel;
    } else if (mentions(".func")) {
      fail(INVALID_PTX, "not implemented: " + line);
    } else {
      string declaration = take_until(text, at, ';');
      Variable variable = parse_variable(declaration);
      if (mentions(".shared")) {
        names.shared_variables[variable.name] = variable;
      } else {
        program.variables.push_back(allocate_global(variable, declaration, device));
        names.global_addresses[variable.name] = program.variables.back();
      }
    }
  }
  return program;
}
