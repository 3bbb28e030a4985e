// Global memory as one launch sees it, which checks bounds and races between blocks.
//
// An access must stay inside an allocation. A kernel can narrow that to each of its buffers with the
// pseudo-instruction `bound pointer, bytes`. Its pointer arguments then carry their number in their high
// bits, which address arithmetic keeps, so an overrun is seen even where another buffer begins.
#pragma once

#include <cstring>
#include <vector>

#include "common.h"
#include "ptx/access.h"
#include "ptx/block_races.h"

class GlobalMemory {
 public:
  GlobalMemory(int device, bool checks_races);

  void start_block();

  static u64 tagged(u64 pointer, u32 argument) { return pointer | u64(argument + 1) << TAG_SHIFT; }
  void declare_bounds(u64 tagged_pointer, u64 size);

  // Checks an access. For a write, `incoming` is what the caller is about to put there.
  [[gnu::always_inline]] u8* reach(u64 address, u32 size, Access access, const u8* incoming = nullptr) {
    if (!recent.holds(address, size)) recent = find_window(address, size);
    u8* bytes = recent.bytes + (address - recent.start);
    if (recent.lines && access != Access::UNWATCHED) {
      LineHistory& line = recent.lines[address / LineHistory::BYTES - recent.start / LineHistory::BYTES];
      bool races = access == Access::READ ? line.read(address, size, blocks)
                                          : line.write(address, size, memcmp(bytes, incoming, size), blocks);
      if (races) fail_race(address, access);
    }
    return bytes;
  }

 private:
  static constexpr int TAG_SHIFT = 52;

  // An allocation, or a buffer inside one.
  struct Window {
    u64 start = 0;
    u64 size = 0;
    u8* bytes = nullptr;
    LineHistory* lines = nullptr;  // From the line that holds `start`. Null if races are not checked.

    bool holds(u64 address, u32 length) const {
      return address - start < size && address - start + length <= size;
    }
  };

  Window window_from(u64 start) const;
  Window find_window(u64 address, u32 size);
  [[noreturn]] static void fail_race(u64 address, Access access);

  int device;
  bool checks_races;
  BlockNumbers blocks;
  std::vector<Window> windows;
  Window recent;
};
