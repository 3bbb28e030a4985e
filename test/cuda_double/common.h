// What the driver API and the PTX interpreter both need: faults, settings and counters.
#pragma once

#include <cstdint>
#include <string>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

// CUresult.
enum Result {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  INVALID_DEVICE = 101,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  ILLEGAL_ADDRESS = 700,
  HOST_MEMORY_ALREADY_REGISTERED = 712,
  HOST_MEMORY_NOT_REGISTERED = 713,
  MISALIGNED_ADDRESS = 716,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
};

// Thrown anywhere, and turned into a result by the API function that was called.
struct Fault {
  Result code;
  std::string what;
};

[[noreturn]] void fail(Result code, const std::string& what);

inline void require(bool holds, Result code, const char* what) {
  if (!holds) fail(code, what);
}

std::string hex(u64 number);

// Each starts from the variable CUDA_DOUBLE_<NAME>, and tests may change it later. See README.md.
struct Settings {
  u64 arch = 90;
  u64 devices = 1;
  u64 capacity = ~0ull;
  u64 dry = 0;
  u64 races = 1;
  u64 blocks = ~0ull;
};
extern Settings settings;

void count(const std::string& name, s64 amount = 1);
