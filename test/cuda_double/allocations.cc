#include "allocations.h"

#include <cstdlib>
#include <cstring>
#include <map>

#include "driver/api.h"

namespace {

constexpr u64 ALIGNMENT = 512;
constexpr u64 GAP = 1 << 16;

auto& allocations = immortal<std::map<u64, Allocation>>();
auto& bytes_on_device = immortal<std::map<int, u64>>();
// Far below where Linux puts a process's heap and mappings.
u64 next_device_address = 1ull << 45;

void account(const Allocation& allocation, s64 change) {
  count("live_bytes", change);
  if (allocation.kind == Allocation::PINNED) return count("live_bytes:host", change);
  count("live_bytes:" + std::to_string(allocation.device), change);
  bytes_on_device[allocation.device] += change;
}

}  // namespace

const Allocation& allocate(u64 size, Allocation::Kind kind, int device) {
  require(size, INVALID_VALUE, "an allocation of zero bytes");
  bool fits = kind == Allocation::PINNED || bytes_on_device[device] + size <= settings.capacity;
  require(fits, OUT_OF_MEMORY, "the device is full");
  u64 padded = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  u8* bytes = static_cast<u8*>(aligned_alloc(ALIGNMENT, padded));
  require(bytes, OUT_OF_MEMORY, "the host is full");
  if (!settings.dry) memset(bytes, 0xff, padded);

  Allocation allocation{u64(bytes), size, bytes, kind, device};
  if (allocation.is_on_device()) {
    allocation.start = next_device_address;
    next_device_address += padded + GAP;
  }
  account(allocation, size);
  return allocations[allocation.start] = allocation;
}

void register_host_memory(u64 start, u64 size) {
  bool overlaps =
      allocation_at(start) || allocations.lower_bound(start) != allocations.lower_bound(start + size);
  require(!overlaps, HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered");
  allocations[start] = {start, size, reinterpret_cast<u8*>(start), Allocation::REGISTERED};
}

void release(u64 start) {
  auto found = allocations.find(start);
  require(found != allocations.end(), INVALID_VALUE, "not an allocation");
  if (const Allocation& allocation = found->second; allocation.kind != Allocation::REGISTERED) {
    account(allocation, -allocation.size);
    free(allocation.bytes);
  }
  allocations.erase(found);
}

const Allocation* allocation_at(u64 address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const Allocation& allocation = std::prev(after)->second;
  return address - allocation.start < allocation.size ? &allocation : nullptr;
}
