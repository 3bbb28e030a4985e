// The one way in, cuGetProcAddress, and what happens around every call.
#include "driver/api.h"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include "driver/context.h"

namespace {

std::map<std::string, void*>& entry_points() {
  static auto& table = immortal<std::map<std::string, void*>>();
  return table;
}

auto& last_fault = immortal<std::string>();

// IREE looks up every function that it knows, so a lookup must not fail.
Result unimplemented() {
  fprintf(stderr, "cuda double: an unimplemented function was called\n");
  return NOT_SUPPORTED;
}

void log_call(const char* name, std::initializer_list<u64> arguments) {
  fprintf(call_log(), "[%d] %s", gettid() - getpid(), name);
  for (u64 argument : arguments) fprintf(call_log(), argument >> 32 ? " 0x%lx" : " %lu", argument);
  fprintf(call_log(), "\n");
  fflush(call_log());
}

const char* error_name(Result code) {
  switch (code) {
#define NAME(code) \
  case code:       \
    return "CUDA_ERROR_" #code;
    NAME(INVALID_VALUE)
    NAME(OUT_OF_MEMORY)
    NAME(INVALID_DEVICE)
    NAME(INVALID_CONTEXT)
    NAME(NO_BINARY_FOR_GPU)
    NAME(INVALID_PTX)
    NAME(INVALID_HANDLE)
    NAME(NOT_FOUND)
    NAME(ILLEGAL_ADDRESS)
    NAME(HOST_MEMORY_ALREADY_REGISTERED)
    NAME(HOST_MEMORY_NOT_REGISTERED)
    NAME(MISALIGNED_ADDRESS)
    NAME(LAUNCH_FAILED)
    NAME(NOT_SUPPORTED)
#undef NAME
    case SUCCESS:
      return "CUDA_SUCCESS";
  }
  return "CUDA_ERROR_UNKNOWN";
}

void cuGetErrorName(Result code, const char** name) { *name = error_name(code); }
API(NO_CONTEXT, cuGetErrorName);

void cuGetErrorString(Result code, const char** text) { *text = error_name(code); }
API(NO_CONTEXT, cuGetErrorString);

}  // namespace

std::mutex& driver_lock() {
  static auto& lock = immortal<std::mutex>();
  return lock;
}

FILE* call_log() {
  static const char* path = getenv("CUDA_DOUBLE_LOG");
  static FILE* file = path ? fopen(path, "a") : nullptr;
  return file;
}

Result guarded_call(const char* name, Needs needs, std::initializer_list<u64> arguments, void (*body)(void*),
                    void* closure) {
  std::lock_guard guard(driver_lock());
  count(name);
  if (call_log()) log_call(name, arguments);
  try {
    if (needs == CONTEXT && current_context().failure) return current_context().failure;
    body(closure);
    return SUCCESS;
  } catch (const Fault& fault) {
    count("errors");
    last_fault = fault.what;
    fprintf(stderr, "cuda double: %s: %s\n", name, fault.what.c_str());
    return fault.code;
  }
}

bool add_entry_point(const char* name, void* function) {
  return entry_points().emplace(name, function).second;
}

EXPORT Result cuGetProcAddress(const char* name, void** function) {
  auto found = entry_points().find(name);
  *function = found == entry_points().end() ? reinterpret_cast<void*>(unimplemented) : found->second;
  return SUCCESS;
}
[[maybe_unused]] static const bool finds_itself =
    add_entry_point("cuGetProcAddress", reinterpret_cast<void*>(cuGetProcAddress));

// For tests: why the last call that failed did so.
EXPORT const char* cudaDoubleLastFault() {
  std::lock_guard guard(driver_lock());
  thread_local std::string text;
  text = last_fault;
  return text.c_str();
}
