// What the devices say about themselves.
#include <cstring>
#include <map>

#include "driver/api.h"
#include "driver/context.h"

u32 shared_memory_limit() {
  switch (settings.arch) {
    case 75:
      return 64 << 10;
    case 80:
      return 163 << 10;
    case 90:
    case 100:
      return 227 << 10;
    default:
      return 99 << 10;
  }
}

namespace {

void cuInit(u32) {}
API(NO_CONTEXT, cuInit);

void cuDriverGetVersion(int* version) { *version = 13000; }
API(NO_CONTEXT, cuDriverGetVersion);

void cuDeviceGetCount(int* devices) { *devices = settings.devices; }
API(NO_CONTEXT, cuDeviceGetCount);

void cuDeviceGet(int* device, int ordinal) {
  require(u64(ordinal) < settings.devices, INVALID_DEVICE, "no such device");
  *device = ordinal;
}
API(NO_CONTEXT, cuDeviceGet);

void cuDeviceGetName(char* name, int size, int) { snprintf(name, size, "Test double sm_%lu", settings.arch); }
API(NO_CONTEXT, cuDeviceGetName);

void cuDeviceGetUuid(char* uuid, int device) { memset(uuid, 0xdb + device, 16); }
API(NO_CONTEXT, cuDeviceGetUuid);

// As on an H100, but for the architecture and its shared memory. Any other attribute is 0.
void cuDeviceGetAttribute(int* value, int attribute, int) {
  std::map<int, u64> values = {
      {1, 1024},                           // MAX_THREADS_PER_BLOCK
      {2, 1024},                           // MAX_BLOCK_DIM_X
      {3, 1024},                           // MAX_BLOCK_DIM_Y
      {4, 64},                             // MAX_BLOCK_DIM_Z
      {5, INT32_MAX},                      // MAX_GRID_DIM_X
      {6, 65535},                          // MAX_GRID_DIM_Y
      {7, 65535},                          // MAX_GRID_DIM_Z
      {8, 48 << 10},                       // MAX_SHARED_MEMORY_PER_BLOCK
      {10, 32},                            // WARP_SIZE
      {12, 65536},                         // MAX_REGISTERS_PER_BLOCK
      {16, 132},                           // MULTIPROCESSOR_COUNT
      {19, 1},                             // CAN_MAP_HOST_MEMORY
      {38, 50 << 20},                      // L2_CACHE_SIZE
      {39, 2048},                          // MAX_THREADS_PER_MULTIPROCESSOR
      {41, 1},                             // UNIFIED_ADDRESSING
      {75, settings.arch / 10},            // COMPUTE_CAPABILITY_MAJOR
      {76, settings.arch % 10},            // COMPUTE_CAPABILITY_MINOR
      {81, shared_memory_limit() + 1024},  // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
      {82, 65536},                         // MAX_REGISTERS_PER_MULTIPROCESSOR
      {83, 1},                             // MANAGED_MEMORY
      {89, 1},                             // CONCURRENT_MANAGED_ACCESS
      {97, shared_memory_limit()},         // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
      {106, 32},                           // MAX_BLOCKS_PER_MULTIPROCESSOR
      {113, 1},                            // READ_ONLY_HOST_REGISTER_SUPPORTED
      {115, 1},                            // MEMORY_POOLS_SUPPORTED
  };
  *value = values[attribute];
}
API(NO_CONTEXT, cuDeviceGetAttribute);

}  // namespace
