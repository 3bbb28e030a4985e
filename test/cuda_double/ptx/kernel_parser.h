// Parses one .entry: its parameters, its names and their scopes, and its statements.
#pragma once

#include <map>
#include <memory>

#include "ptx/kernel.h"
#include "ptx/syntax.h"

// What a module declares outside its kernels.
struct ModuleNames {
  std::map<std::string, u64> global_addresses;
  std::map<std::string, Variable> shared_variables;
};

// Moves `at` from the start of the kernel's text, which has no comments, to its end.
std::shared_ptr<Kernel> parse_kernel(const std::string& text, size_t& at, const ModuleNames& module);
