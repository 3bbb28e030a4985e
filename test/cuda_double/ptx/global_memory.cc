#include "ptx/global_memory.h"

#include <algorithm>
#include <cstdlib>

#include "allocations.h"

namespace {

u64 blocks_ever_run = 0;

LineHistory* lines_of(const Allocation& allocation) {
  if (!allocation.history) {
    // Pages of it that no kernel touches cost nothing.
    void* zeros = calloc(allocation.size / LineHistory::BYTES + 2, sizeof(LineHistory));
    require(zeros, OUT_OF_MEMORY, "the host is full");
    allocation.history.reset(static_cast<LineHistory*>(zeros), free);
  }
  return allocation.history.get();
}

}  // namespace

GlobalMemory::GlobalMemory(int device, bool checks_races)
    : device(device), checks_races(checks_races), blocks{.first_of_launch = blocks_ever_run + 1} {}

void GlobalMemory::start_block() { blocks.current = ++blocks_ever_run; }

// To the end of the allocation, or empty if there is none that this device can reach.
GlobalMemory::Window GlobalMemory::window_from(u64 start) const {
  u64 address = start & low_bits(TAG_SHIFT);
  const Allocation* allocation = allocation_at(address);
  if (!allocation || !allocation->is_visible_to(device)) return {start};
  u64 offset = address - allocation->start;
  u64 line = address / LineHistory::BYTES - allocation->start / LineHistory::BYTES;
  return {start, allocation->size - offset, allocation->bytes + offset,
          checks_races ? lines_of(*allocation) + line : nullptr};
}

void GlobalMemory::declare_bounds(u64 tagged_pointer, u64 size) {
  for (const Window& window : windows) {
    if (window.start == tagged_pointer) return;
  }
  Window& window = windows.emplace_back(window_from(tagged_pointer));
  window.size = std::min(window.size, size);
}

GlobalMemory::Window GlobalMemory::find_window(u64 address, u32 size) {
  for (const Window& window : windows) {
    if (window.holds(address, size)) return window;
  }
  std::string problem = "out of bounds: " + std::to_string(size) + " bytes at ";
  if (u64 tag = address >> TAG_SHIFT) {
    for (const Window& window : windows) {
      if (window.start >> TAG_SHIFT != tag) continue;
      fail(ILLEGAL_ADDRESS, problem + "offset " + std::to_string(s64(address - window.start)) +
                                " of argument " + std::to_string(tag - 1) + ", which has " +
                                std::to_string(window.size));
    }
  } else if (const Allocation* allocation = allocation_at(address)) {
    require(allocation->is_visible_to(device), ILLEGAL_ADDRESS, "an access to another device's memory");
    Window whole = window_from(allocation->start);
    if (whole.holds(address, size)) return windows.emplace_back(whole);
  }
  fail(ILLEGAL_ADDRESS, problem + hex(address));
}

void GlobalMemory::fail_race(u64 address, Access access) {
  std::string place = "global " + hex(address & low_bits(TAG_SHIFT));
  fail(LAUNCH_FAILED, access == Access::READ ? "race: reads " + place + ", which another block changes"
                                             : "race: changes " + place + ", which another block uses");
}
