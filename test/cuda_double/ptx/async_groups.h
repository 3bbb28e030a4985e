// Work that goes on after its instruction, in groups that are committed and awaited in order.
#pragma once

#include <deque>

#include "ptx/ordering.h"

class AsyncGroups {
 public:
  // The one that new work joins. They count from 1.
  u32 open_group() const { return committed + 1; }
  bool is_running(u32 group) const { return group > awaited; }
  bool is_idle() const { return !is_running(last_used); }

  void start() { last_used = open_group(); }
  void commit() { committed++; }

  void start_reading(Ordering* ordering, u32 warp, Span span) {
    if (!ordering) return;
    ordering->start_async_read(warp, span);
    reads.emplace_back(open_group(), span);
  }

  void await(Ordering* ordering, u32 warp, u32 groups_left) {
    awaited = std::max(awaited, committed - std::min(groups_left, committed));
    for (; !reads.empty() && !is_running(reads.front().first); reads.pop_front())
      ordering->finish_async_read(warp, reads.front().second);
  }

 private:
  u32 committed = 0, awaited = 0, last_used = 0;
  std::deque<std::pair<u32, Span>> reads;
};
