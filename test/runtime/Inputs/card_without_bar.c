// A Vulkan driver that passes everything on to lavapipe, but has the memory of a card without resizable BAR:
// a large heap that the host cannot see, and a small window on it that fills up.
// REAL_DRIVER is the path of lavapipe's library.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_LOCAL = 1, HOST_VISIBLE = 2 | 4, HOST_CACHED = 8, OUT_OF_DEVICE_MEMORY = -2 };
enum { PRIVATE_TYPE, HOST_TYPE, WINDOW_TYPE, TYPES };
static const uint64_t WINDOW_BYTES = 80 << 20;

typedef struct {
  uint32_t kind;
  void* next;
} Header;

typedef struct {
  uint32_t type_count;
  struct {
    uint32_t flags, heap;
  } types[32];
  uint32_t heap_count;
  struct {
    uint64_t size;
    uint32_t flags;
  } heaps[16];
} Memory;

typedef struct {
  uint64_t size, alignment;
  uint32_t type_bits;
} Requirements;

typedef struct {
  Header header;
  uint64_t size;
  uint32_t type;
} Allocation;

static void* (*real_device_function)(void*, const char*);
static void (*real_requirements)(void*, uint64_t, Requirements*);
static int (*real_allocate)(void*, const Allocation*, void*, uint64_t*);
static uint64_t window_used;  // It is never given back, which only makes the card stricter.

static void memory(void* device, Memory* out) {
  *out = (Memory){
      TYPES,
      {{DEVICE_LOCAL, 0}, {HOST_VISIBLE | HOST_CACHED, 1}, {DEVICE_LOCAL | HOST_VISIBLE, 2}},
      3,
      {{8ull << 30, DEVICE_LOCAL}, {16ull << 30, 0}, {WINDOW_BYTES, DEVICE_LOCAL}},
  };
}

static void memory2(void* device, Header* out) { memory(device, (Memory*)(out + 1)); }

static void requirements(void* device, uint64_t buffer, Requirements* out) {
  real_requirements(device, buffer, out);
  out->type_bits = (1 << TYPES) - 1;
}

static int allocate(void* device, const Allocation* asked, void* callbacks, uint64_t* out) {
  if (asked->type == WINDOW_TYPE && (window_used += asked->size) > WINDOW_BYTES) return OUT_OF_DEVICE_MEMORY;
  Allocation real = *asked;
  real.type = 0;
  return real_allocate(device, &real, callbacks, out);
}

static void* device_function(void* device, const char* name) {
  void* real = real_device_function(device, name);
  if (!strcmp(name, "vkGetBufferMemoryRequirements")) {
    real_requirements = real;
    return requirements;
  }
  if (!strcmp(name, "vkAllocateMemory")) {
    real_allocate = real;
    return allocate;
  }
  return real;
}

static void* from_lavapipe(const char* name) { return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name); }

void* vk_icdGetInstanceProcAddr(void* instance, const char* name) {
  void* (*find)(void*, const char*) = from_lavapipe("vk_icdGetInstanceProcAddr");
  void* real = find(instance, name);
  if (!real) return NULL;
  if (!strcmp(name, "vkGetDeviceProcAddr")) {
    real_device_function = real;
    return device_function;
  }
  if (!strcmp(name, "vkGetPhysicalDeviceMemoryProperties")) return memory;
  return strstr(name, "vkGetPhysicalDeviceMemoryProperties2") ? memory2 : real;
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t* version) {
  int (*negotiate)(uint32_t*) = from_lavapipe("vk_icdNegotiateLoaderICDInterfaceVersion");
  return negotiate(version);
}
