// The memory that devices can reach.
#pragma once

#include <memory>

#include "common.h"

class LineHistory;

struct Allocation {
  enum Kind { DEVICE, POOL, MANAGED, PINNED, REGISTERED };

  u64 start = 0;  // The device's address. For DEVICE and POOL, a host that reads it has a segmentation fault.
  u64 size = 0;
  u8* bytes = nullptr;
  Kind kind = DEVICE;
  int device = 0;
  mutable std::shared_ptr<LineHistory> history;  // The race check makes it when it first needs it.

  bool is_on_device() const { return kind == DEVICE || kind == POOL; }
  bool is_visible_to(int reader) const { return !is_on_device() || reader == device; }
};

// New memory is all NaNs. Device addresses are never reused, and have gaps between them.
const Allocation& allocate(u64 size, Allocation::Kind kind, int device);
void register_host_memory(u64 start, u64 size);
void release(u64 start);

// The allocation that holds `address`, or null.
const Allocation* allocation_at(u64 address);
