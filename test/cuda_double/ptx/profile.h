// Counts of what each instruction did in a launch, for the file that CUDA_DOUBLE_PROFILE names.
#pragma once

#include "ptx/interpreter.h"
#include "ptx/memory.h"

// Adds the cost of an access to that of the warp's running instruction.
void profile_access(Warp& warp, LaneMask mask, const Address& address, u32 size);
// The global side of a copy: by each lane, or of one run of bytes.
void profile_copied(Warp& warp, LaneMask mask, const Address& address);
void profile_copied(Warp& warp, u64 address, u32 size);
// Shared memory that wgmma or a bulk copy moves, which is taken to have no bank conflicts.
void profile_streamed(Warp& warp, u32 bytes);

// Appends a line for the launch, then "runs cost least-cost text" for each instruction that ran.
void write_profile(const Launch& launch, const char* path);
