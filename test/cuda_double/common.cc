#include "common.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>

#include "driver/api.h"

namespace {

const std::pair<const char*, u64 Settings::*> SETTING_NAMES[] = {
    {"ARCH", &Settings::arch}, {"DEVICES", &Settings::devices}, {"CAPACITY", &Settings::capacity},
    {"DRY", &Settings::dry},   {"RACES", &Settings::races},     {"BLOCKS", &Settings::blocks},
};

Settings from_environment() {
  Settings found;
  for (auto [name, member] : SETTING_NAMES) {
    const char* value = getenv((std::string("CUDA_DOUBLE_") + name).c_str());
    if (value) found.*member = strtoull(value, nullptr, 0);
  }
  return found;
}

auto& counts = immortal<std::map<std::string, s64>>();

}  // namespace

Settings settings = from_environment();

void fail(Result code, const std::string& what) { throw Fault{code, what}; }

std::string hex(u64 number) {
  char text[24];
  snprintf(text, sizeof text, "0x%lx", number);
  return text;
}

void count(const std::string& name, s64 amount) { counts[name] += amount; }

// For tests: exchanges a setting with `*value`. False if there is no such setting.
EXPORT bool cudaDoubleExchangeSetting(const char* wanted, u64* value) {
  std::lock_guard guard(driver_lock());
  for (auto [name, member] : SETTING_NAMES) {
    if (std::string(name) != wanted) continue;
    std::swap(settings.*member, *value);
    return true;
  }
  return false;
}

// For tests: a "name amount" line for each counter.
EXPORT const char* cudaDoubleCounts() {
  std::lock_guard guard(driver_lock());
  thread_local std::string text;
  text.clear();
  for (auto& [name, amount] : counts) text += name + " " + std::to_string(amount) + "\n";
  return text.c_str();
}
