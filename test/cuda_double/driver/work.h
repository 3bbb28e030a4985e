// The work that a stream or a graph can hold. Each is checked when it is made, and again when it runs.
#pragma once

#include "driver/context.h"

struct Function;

// CUDA_KERNEL_NODE_PARAMS.
struct LaunchRequest {
  Function* function;
  u32 grid[3];
  u32 block[3];
  u32 shared_bytes;
  void** arguments;
};

Work launching(const LaunchRequest& request, const Context& context);
Work copying(u64 to, u64 from, u64 size);
Work filling(u64 to, u32 value, u32 width, u64 elements, const Context& context);
