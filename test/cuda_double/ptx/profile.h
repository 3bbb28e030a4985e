// Counts of what each instruction did in a launch, for the file that CUDA_DOUBLE_PROFILE names.
#pragma once

#include "ptx/interpreter.h"
#include "ptx/memory.h"

// Adds the cost of an access to that of the warp's running instruction.
void profile_access(Warp& warp, LaneMask mask, const Address& address, u32 size);

// Appends a line for the launch, then "runs cost least-cost text" for each instruction that ran.
void write_profile(const Launch& launch, const char* path);
