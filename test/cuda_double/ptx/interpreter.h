// What the driver asks of the PTX interpreter.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "common.h"

struct Kernel;

struct Program {
  u32 arch = 0;
  bool is_arch_specific = false;  // As sm_90a is: later devices do not run it.
  std::map<std::string, std::shared_ptr<Kernel>> kernels;
  std::vector<u64> variables;  // The allocations of its global variables.
};

// Whatever the interpreter does not know, it refuses here.
Program parse_ptx(const std::string& source, int device);

struct Launch {
  std::shared_ptr<Kernel> kernel;
  int device;
  u32 grid[3];
  u32 block[3];
  u32 shared_bytes;
  std::vector<u8> parameters;
};

void allow_shared_memory(Kernel& kernel, u32 bytes, u32 device_limit);
// Checks the launch against the kernel's limits, and copies the arguments into it.
void prepare(Launch& launch, void** arguments);
void execute(const Launch& launch);

// CUtensorMap. The real layout is opaque; this one only has to fit its 128 bytes.
struct TensorMap {
  u64 address;
  u64 strides[4];
  u32 sizes[5];
  u32 box[5];
  u32 rank;
  u32 element_bytes;
  u32 swizzle;
};
