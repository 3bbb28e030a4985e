// Allocating, registering and freeing memory, and memory pools.
#include "allocations.h"
#include "driver/api.h"
#include "driver/context.h"

namespace {

u64 allocate_here(u64 size, Allocation::Kind kind) {
  return allocate(size, kind, current_context().device).start;
}

void wait_and_release(u64 start) {
  const Allocation* allocation = allocation_at(start);
  if (allocation && allocation->kind != Allocation::POOL) finish_work_everywhere();
  release(start);
}

void cuMemAlloc(u64* start, u64 size) { *start = allocate_here(size, Allocation::DEVICE); }
API(CONTEXT, cuMemAlloc);

void cuMemFree(u64 start) { wait_and_release(start); }
API(CONTEXT, cuMemFree);

void cuMemAllocManaged(u64* start, u64 size, u32) { *start = allocate_here(size, Allocation::MANAGED); }
API(CONTEXT, cuMemAllocManaged);

void cuMemPrefetchAsync(u64, u64, int, Stream*) {}
API(CONTEXT, cuMemPrefetchAsync);

void cuMemHostAlloc(u64* start, u64 size, u32 flags) {
  constexpr u32 WRITE_COMBINED = 4;
  *start = allocate_here(size, Allocation::PINNED);
  if (flags & WRITE_COMBINED) count("write_combined");
}
API(CONTEXT, cuMemHostAlloc);

void cuMemFreeHost(u64 start) { wait_and_release(start); }
API(CONTEXT, cuMemFreeHost);

void cuMemHostRegister(u64 start, u64 size, u32) { register_host_memory(start, size); }
API(CONTEXT, cuMemHostRegister);

void cuMemHostUnregister(u64 start) {
  const Allocation* allocation = allocation_at(start);
  bool is_registered = allocation && allocation->kind == Allocation::REGISTERED;
  require(is_registered, HOST_MEMORY_NOT_REGISTERED, "the memory is not registered");
  wait_and_release(start);
}
API(CONTEXT, cuMemHostUnregister);

void cuMemHostGetDevicePointer(u64* on_device, u64 on_host, u32) {
  require(allocation_at(on_host), INVALID_VALUE, "the memory is not pinned");
  *on_device = on_host;
}
API(CONTEXT, cuMemHostGetDevicePointer);

// A pool keeps nothing back: it only knows its device.
struct Pool {
  int device;
};

// The start of CUmemPoolProps.
struct PoolProperties {
  int allocation_type, handle_types, location_type, device;
};

void cuMemPoolCreate(Pool** pool, const PoolProperties* properties) { *pool = new Pool{properties->device}; }
API(NO_CONTEXT, cuMemPoolCreate);

void cuMemPoolDestroy(Pool* pool) { delete pool; }
API(NO_CONTEXT, cuMemPoolDestroy);

void cuMemPoolSetAttribute(Pool*, int attribute, const u64* value) {
  if (call_log()) fprintf(call_log(), "    %d = %lu\n", attribute, *value);
}
API(NO_CONTEXT, cuMemPoolSetAttribute);

void cuMemPoolGetAttribute(Pool*, int, u64* value) { *value = 0; }
API(NO_CONTEXT, cuMemPoolGetAttribute);

void cuMemPoolTrimTo(Pool*, u64) {}
API(NO_CONTEXT, cuMemPoolTrimTo);

void cuMemAllocFromPoolAsync(u64* start, u64 size, Pool* pool, Stream*) {
  *start = allocate(size, Allocation::POOL, pool->device).start;
}
API(CONTEXT, cuMemAllocFromPoolAsync);

void cuMemFreeAsync(u64 start, Stream* stream) {
  context_of(stream).queue.push_back([start] { release(start); });
}
API(CONTEXT, cuMemFreeAsync);

}  // namespace
