#include "ptx/shared_memory.h"

#include <algorithm>
#include <cstring>
#include <functional>

SharedMemory::SharedMemory(u32 size, u32 threads, const Kernel& kernel)
    : bytes(size),
      readers(size / 4 + 1),
      writers(size / 4 + 1),
      in_flight(size / 4 + 1),
      is_written_in_parts(size / 4 + 1),
      checks_races(settings.races && !kernel.syncs_part_of_block),
      ignored_thread_bits(kernel.syncs_lanes ? 5 : 0) {
  if (settings.races && kernel.syncs_part_of_block)
    ordering = std::make_unique<Ordering>(size, (threads + WARP_SIZE - 1) / WARP_SIZE);
}

void SharedMemory::start_block() {
  std::fill(bytes.begin(), bytes.end(), 0xff);
  if (ordering) ordering->start_block();
  pass_barrier();
}

void SharedMemory::pass_barrier() {
  barriers_passed += ONE_BARRIER;
  if (barriers_passed) return;
  // The count has wrapped round, so old stamps would look new.
  std::fill(readers.begin(), readers.end(), 0);
  std::fill(writers.begin(), writers.end(), 0);
  barriers_passed = ONE_BARRIER;
}

u8* SharedMemory::reach(u32 address, u32 size, u32 thread, Access access, const u8* incoming) {
  if (address < SHARED_START || u64(address) + size > bytes.size()) fail_out_of_bounds(address, size);
  if (access == Access::READ) watch_read(address, size, thread);
  if (access == Access::WRITE && checks_races) watch_write(address, size, thread, incoming);
  if (access == Access::READ && ordering) ordering->read(thread / WARP_SIZE, {address, size});
  if (access == Access::WRITE && ordering) order_write(address, size, thread, incoming, true);
  return &bytes[address];
}

const u8* SharedMemory::reach_async(Span span) {
  const u8* start = reach(span.address, span.size, 0, Access::UNWATCHED);
  const u8* first = &in_flight[span.address / 4];
  if (std::any_of(first, first + span.size / 4, std::identity())) fail_unawaited(span.address);
  return start;
}

void SharedMemory::order_write(u32 address, u32 size, u32 thread, const u8* incoming, bool needs_fence) {
  ordering->write(thread / WARP_SIZE, {address, size}, memcmp(&bytes[address], incoming, size), needs_fence);
}

// Where races are not checked, nothing stamps a write, so no read can race.
void SharedMemory::watch_read(u32 address, u32 size, u32 thread) {
  Stamp own = stamp_of(thread);
  for (u32 word = address / 4; word < (address + size + 3) / 4; word++) {
    if (in_flight[word]) fail_unawaited(address);
    bool must_overlap = size >= 4 || !is_written_in_parts[word];
    if (must_overlap && is_another_since_barrier(writers[word], own)) fail_race(address, "wrote");
    if (size >= 4) readers[word] = is_another_since_barrier(readers[word], own) ? own | SEVERAL : own;
  }
}

void SharedMemory::watch_write(u32 address, u32 size, u32 thread, const u8* incoming) {
  Stamp own = stamp_of(thread);
  bool is_part = size < 4;
  for (u32 offset = 0; offset < size; offset += 4) {
    u32 at = address + offset, word = at / 4;
    bool another_wrote = is_another_since_barrier(writers[word], own);
    bool must_overlap = !is_part || !is_written_in_parts[word];
    if (another_wrote && must_overlap && memcmp(&bytes[at], incoming + offset, std::min(size, 4u)))
      fail_race(at, "wrote");
    if (is_another_since_barrier(readers[word], own)) fail_race(at, "read");
    writers[word] = is_part && another_wrote ? own | SEVERAL : own;
    is_written_in_parts[word] = is_part;
  }
}

void SharedMemory::start_copy(u32 address, u32 size, u32 thread) {
  u8* target = reach(address, size, thread, Access::UNWATCHED);
  if (ordering) order_write(address, size, thread, target, false);
  for (u32 word = address / 4; word < (address + size) / 4; word++) {
    if (checks_races && is_another_since_barrier(readers[word], stamp_of(thread)))
      fail_race(4 * word, "read");
    in_flight[word]++;
  }
}

void SharedMemory::finish_copy(u32 address, u32 size, u32 thread, const u8* incoming) {
  for (u32 word = address / 4; word < (address + size) / 4; word++) in_flight[word]--;
  if (checks_races) watch_write(address, size, thread, incoming);
  // Triton puts no proxy fence between a cp.async and a wgmma.
  if (ordering) order_write(address, size, thread, incoming, false);
  memcpy(&bytes[address], incoming, size);
}

void SharedMemory::fail_out_of_bounds(u32 address, u32 size) {
  fail(ILLEGAL_ADDRESS, "out of bounds: " + std::to_string(size) + " bytes at shared " + hex(address));
}

void SharedMemory::fail_unawaited(u32 address) {
  fail(LAUNCH_FAILED, "reads shared " + hex(address) + " before its cp.async was awaited");
}

void SharedMemory::fail_race(u32 address, const char* what_the_other_did) {
  fail(LAUNCH_FAILED, std::string("race: another thread ") + what_the_other_did + " shared " + hex(address) +
                          " since the last barrier");
}
