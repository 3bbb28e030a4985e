// How a C++ function becomes a function of the driver API: write it, and name it in API(...).
#pragma once

#include <cstdio>
#include <initializer_list>
#include <mutex>

#include "common.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// An object that is never destroyed, since IREE's threads outlive main.
template <class T>
T& immortal() {
  return *new T;
}

// Held during every call.
std::mutex& driver_lock();

// The file that CUDA_DOUBLE_LOG names, or null.
FILE* call_log();

enum Needs { NO_CONTEXT, CONTEXT };

// Counts and logs a call, runs `body(closure)`, and turns a Fault into its result.
Result guarded_call(const char* name, Needs needs, std::initializer_list<u64> arguments, void (*body)(void*),
                    void* closure);

bool add_entry_point(const char* name, void* function);

template <auto function, Needs needs, class... Arguments>
bool add_guarded(const char* name, void (*)(Arguments...)) {
  static const char* own_name = name;
  auto entry_point = [](Arguments... arguments) {
    auto bound = [&] { function(arguments...); };
    auto run = [](void* closure) { (*static_cast<decltype(bound)*>(closure))(); };
    return guarded_call(own_name, needs, {(u64)arguments...}, run, &bound);
  };
  return add_entry_point(name, reinterpret_cast<void*>(+entry_point));
}

// Trailing parameters that the double ignores may be left out of the function.
#define API(needs, function) \
  [[maybe_unused]] static const bool function##_added = add_guarded<function, needs>(#function, function)
