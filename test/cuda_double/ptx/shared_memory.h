// A block's shared memory, which checks bounds and races.
//
// Two threads race if one writes a word that the other touches, with no barrier between. Writing what is
// already there does not race with another write. A race is missed only if both accesses are of less
// than a word, or the first is a read of less than a word.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "common.h"
#include "ptx/access.h"
#include "ptx/kernel.h"
#include "ptx/ordering.h"

class SharedMemory {
  // Who last touched a word: the count of barriers passed, then a bit for "several threads", then the thread.
  using Stamp = u32;
  static constexpr Stamp SEVERAL = 1 << 10;
  static constexpr Stamp ONE_BARRIER = 1 << 11;

  template <u32 bytes>
  struct StampVector {
    typedef Stamp Type [[gnu::vector_size(bytes)]];
  };

  Stamp stamp_of(u32 thread) const { return barriers_passed | thread >> ignored_thread_bits; }

  // Of one stamp, or of a vector of them.
  static auto is_another_since_barrier(auto stamp, Stamp own) { return (stamp ^ own) - 1 < ONE_BARRIER - 1; }

 public:
  SharedMemory(u32 size, u32 threads, const Kernel& kernel);

  // Takes over the race checks in a kernel that synchronises part of a block. Otherwise null.
  std::unique_ptr<Ordering> ordering;

  void start_block();
  void pass_barrier();

  // Checks an access. For a write, `incoming` is what the caller is about to put there.
  u8* reach(u32 address, u32 size, u32 thread, Access access, const u8* incoming = nullptr);

  // The same checks for a whole warp's read of whole words, a lane's words at once. Products do little else.
  template <u32 size>
  void read_lanes(const u64* addresses, LaneMask mask, u32 first_thread, u8* data) {
    using Stamps = typename StampVector<size>::Type;
    // In locals, since every store to `data` might change a member.
    const u8 *memory = bytes.data(), *awaited = in_flight.data();
    Stamp *read_by = readers.data(), *written_by = writers.data(), now = barriers_passed;
    u32 last_address = bytes.size() - size, shift = ignored_thread_bits;
    for (int lane : Lanes{mask}) {
      u32 address = addresses[lane], word = address / 4, unawaited = 0;
      if (address < SHARED_START || address > last_address) fail_out_of_bounds(address, size);
      memcpy(&unawaited, awaited + word, size / 4);
      if (unawaited) fail_unawaited(address);
      memcpy(data + lane * size, memory + address, size);
      if (ordering) ordering->read(first_thread / WARP_SIZE, {address, size});

      Stamp own = now | (first_thread + lane) >> shift;
      Stamps last_readers, last_writers;
      memcpy(&last_readers, read_by + word, size);
      memcpy(&last_writers, written_by + word, size);
      last_readers = own | (Stamps(is_another_since_barrier(last_readers, own)) & SEVERAL);
      memcpy(read_by + word, &last_readers, size);
      auto races = is_another_since_barrier(last_writers, own);
      constexpr Stamps NONE = {};
      if (memcmp(&races, &NONE, size)) fail_race(address, "wrote");
    }
  }

  // For wgmma and bulk stores, whose races `ordering` checks.
  const u8* reach_async(Span span);

  // From the one to the other, the words are a cp.async's, and nobody may read them.
  void start_copy(u32 address, u32 size, u32 thread);
  void finish_copy(u32 address, u32 size, u32 thread, const u8* incoming);

 private:
  void order_write(u32 address, u32 size, u32 thread, const u8* incoming, bool needs_fence);
  void watch_read(u32 address, u32 size, u32 thread);
  void watch_write(u32 address, u32 size, u32 thread, const u8* incoming);
  [[noreturn]] static void fail_out_of_bounds(u32 address, u32 size);
  [[noreturn]] static void fail_unawaited(u32 address);
  [[noreturn]] static void fail_race(u32 address, const char* what_the_other_did);

  std::vector<u8> bytes;
  std::vector<Stamp> readers, writers;  // By word.
  std::vector<u8> in_flight;            // By word: how many copies have yet to land there.
  std::vector<u8> is_written_in_parts;  // By word.
  Stamp barriers_passed = 0;
  bool checks_races;
  u32 ignored_thread_bits;  // Where lanes synchronise among themselves, a warp counts as one thread.
};
