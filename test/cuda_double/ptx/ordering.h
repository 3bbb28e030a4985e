// Which accesses to shared memory are ordered, in a kernel whose warps do not all meet at every barrier.
//
// Each warp, and each mbarrier's copies, is an agent with a vector clock. An agent's own entry counts the
// times that it has released its work to others. The lanes of one warp are taken to be in order.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "common.h"

struct Span {
  u32 address, size;
};

class Ordering {
  static constexpr u32 WARPS = 32, AGENTS = WARPS + 96;

 public:
  // What an agent knows to be over.
  struct Clock {
    std::array<u32, AGENTS> done = {};
    std::array<u32, WARPS> fenced = {};  // Of that, what a proxy fence has followed.

    void join(const Clock& other);
  };

  Ordering(u32 bytes, u32 warps);

  void start_block();
  // Fails if a copy or a product still uses shared memory.
  void finish_block() const;

  void release(u32 warp, Clock& to);
  void acquire(u32 warp, const Clock& from) { clocks[warp].join(from); }
  void fence_proxy(u32 warp);

  void arrive(u32 warp, u32 mbarrier) { release(warp, barrier_at(mbarrier).arrived); }
  void complete_phase(u32 mbarrier);
  void observe_phase(u32 warp, u32 mbarrier) { acquire(warp, barrier_at(mbarrier).completed); }

  void read(u32 warp, Span span);
  void write(u32 warp, Span span, bool changes, bool needs_fence);

  // By wgmma or a bulk store, from its issue until it is awaited.
  void start_async_read(u32 warp, Span span);
  void finish_async_read(u32 warp, Span span);
  // By a bulk load, from its issue until it lands.
  void start_async_write(u32 warp, Span span);
  void finish_async_write(u32 mbarrier, Span span);

 private:
  struct Word {
    u32 written_at = 0;
    u8 writer = 0;
    bool needs_fence = false;
    bool is_arriving = false;
    u8 async_readers = 0;
  };

  struct Barrier {
    u32 agent;
    u32 phases = 0;
    Clock arrived, completed;
  };

  Barrier& barrier_at(u32 address);
  void require_written(u32 warp, u32 word) const;
  void require_unread(u32 warp, u32 word) const;

  std::vector<Word> words;
  std::vector<u32> read_at;  // By warp, then word.
  std::vector<Clock> clocks;
  std::map<u32, Barrier> barriers;
  u64 unfinished_reads = 0, unfinished_writes = 0;
};
