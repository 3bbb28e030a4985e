// Copies and fills. With unified addresses, a copy may reach any device's memory from any context.
#include <cstring>

#include "allocations.h"
#include "driver/api.h"
#include "driver/work.h"

namespace {

u8* bytes_at(u64 address, u64 size, Result otherwise) {
  const Allocation* allocation = allocation_at(address);
  bool is_inside = allocation && address + size <= allocation->start + allocation->size;
  require(is_inside, otherwise, "a copy or fill leaves its allocation");
  return allocation->bytes + (address - allocation->start);
}

}  // namespace

Work copying(u64 to, u64 from, u64 size) {
  if (!size) return [] {};
  bytes_at(to, size, INVALID_VALUE);
  if (!allocation_at(from)) {
    // The driver reads pageable memory before it returns.
    std::string staged(reinterpret_cast<char*>(from), size);
    return [=] { memcpy(bytes_at(to, size, ILLEGAL_ADDRESS), staged.data(), size); };
  }
  bytes_at(from, size, INVALID_VALUE);
  return [=] { memmove(bytes_at(to, size, ILLEGAL_ADDRESS), bytes_at(from, size, ILLEGAL_ADDRESS), size); };
}

Work filling(u64 to, u32 value, u32 width, u64 elements, const Context& context) {
  if (!elements) return [] {};
  require(to % width == 0, INVALID_VALUE, "a misaligned fill");
  bytes_at(to, elements * width, INVALID_VALUE);
  require(allocation_at(to)->is_visible_to(context.device), INVALID_VALUE,
          "a fill of another device's memory");
  return [=] {
    u8* bytes = bytes_at(to, elements * width, ILLEGAL_ADDRESS);
    for (u64 n = 0; n < elements; n++) memcpy(bytes + n * width, &value, width);
  };
}

namespace {

template <class T>
void fill(u64 to, T value, u64 elements, Stream* stream) {
  Context& context = context_of(stream);
  context.queue.push_back(filling(to, value, sizeof(T), elements, context));
}

constexpr auto cuMemsetD8Async = fill<u8>;
API(CONTEXT, cuMemsetD8Async);

constexpr auto cuMemsetD16Async = fill<u16>;
API(CONTEXT, cuMemsetD16Async);

constexpr auto cuMemsetD32Async = fill<u32>;
API(CONTEXT, cuMemsetD32Async);

void cuMemcpyAsync(u64 to, u64 from, u64 size, Stream* stream) {
  context_of(stream).queue.push_back(copying(to, from, size));
}
API(CONTEXT, cuMemcpyAsync);

void cuMemcpyHtoDAsync(u64 to, u64 from, u64 size, Stream* stream) { cuMemcpyAsync(to, from, size, stream); }
API(CONTEXT, cuMemcpyHtoDAsync);

void cuMemcpyDtoH(u8* to, u64 from, u64 size) {
  current_context().finish_work();
  memcpy(to, bytes_at(from, size, INVALID_VALUE), size);
}
API(CONTEXT, cuMemcpyDtoH);

}  // namespace
