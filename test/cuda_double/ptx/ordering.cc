#include "ptx/ordering.h"

#include <algorithm>
#include <ranges>

namespace {

auto words_of(Span span) { return std::views::iota(span.address / 4, (span.address + span.size + 3) / 4); }

[[noreturn]] void fail_at(u32 word, const char* before, const char* after) {
  fail(LAUNCH_FAILED, std::string(before) + " shared " + hex(4 * word) + " " + after);
}

}  // namespace

void Ordering::Clock::join(const Clock& other) {
  for (u32 n = 0; n < AGENTS; n++) done[n] = std::max(done[n], other.done[n]);
  for (u32 n = 0; n < WARPS; n++) fenced[n] = std::max(fenced[n], other.fenced[n]);
}

Ordering::Ordering(u32 bytes, u32 warps)
    : words(bytes / 4 + 1), read_at(warps * words.size()), clocks(warps) {}

// Clocks run on from the last block, all of whose reads are then over.
void Ordering::start_block() {
  std::fill(words.begin(), words.end(), Word{});
  barriers.clear();
  Clock start;
  for (u32 warp = 0; warp < clocks.size(); warp++) start.done[warp] = clocks[warp].done[warp];
  for (u32 warp = 0; warp < clocks.size(); warp++) (clocks[warp] = start).done[warp]++;
}

void Ordering::finish_block() const {
  require(!unfinished_writes, LAUNCH_FAILED, "ends before the mbarrier phase of a bulk copy was awaited");
  require(!unfinished_reads, LAUNCH_FAILED, "ends before a wgmma or a bulk store was awaited");
}

void Ordering::release(u32 warp, Clock& to) {
  to.join(clocks[warp]);
  clocks[warp].done[warp]++;
}

void Ordering::fence_proxy(u32 warp) {
  Clock& own = clocks[warp];
  std::copy_n(own.done.begin(), WARPS, own.fenced.begin());
  own.done[warp]++;
}

Ordering::Barrier& Ordering::barrier_at(u32 address) {
  u32 next = WARPS + barriers.size();
  Barrier& barrier = barriers.contains(address) ? barriers[address] : (barriers[address] = {.agent = next});
  require(barrier.agent < AGENTS, LAUNCH_FAILED, "not implemented with so many mbarriers");
  return barrier;
}

void Ordering::complete_phase(u32 mbarrier) {
  Barrier& barrier = barrier_at(mbarrier);
  barrier.completed = barrier.arrived;
  barrier.completed.done[barrier.agent] = ++barrier.phases;
}

inline void Ordering::require_written(u32 warp, u32 word) const {
  const Word& last = words[word];
  if (!last.is_arriving && last.written_at <= clocks[warp].done[last.writer]) return;
  if (last.is_arriving || last.writer >= WARPS)
    fail_at(word, "uses", "before the mbarrier phase of its bulk copy was awaited");
  fail_at(word, "race: another warp wrote", "with no barrier since");
}

inline void Ordering::require_unread(u32 warp, u32 word) const {
  if (words[word].async_readers)
    fail_at(word, "overwrites", "before the wgmma or bulk store from it was awaited");
  for (u32 other = 0; other < clocks.size(); other++) {
    if (read_at[other * words.size() + word] > clocks[warp].done[other])
      fail_at(word, "race: another warp read", "with no barrier or mbarrier phase since");
  }
}

void Ordering::read(u32 warp, Span span) {
  if (span.size < 4) return;
  for (u32 word : words_of(span)) {
    require_written(warp, word);
    read_at[warp * words.size() + word] = clocks[warp].done[warp];
  }
}

void Ordering::write(u32 warp, Span span, bool changes, bool needs_fence) {
  for (u32 word : words_of(span)) {
    if (span.size >= 4 && (changes || words[word].is_arriving)) require_written(warp, word);
    require_unread(warp, word);
    words[word] = {.written_at = clocks[warp].done[warp], .writer = u8(warp), .needs_fence = needs_fence};
  }
}

void Ordering::start_async_read(u32 warp, Span span) {
  for (u32 word : words_of(span)) {
    require_written(warp, word);
    Word& last = words[word];
    if (last.needs_fence && last.written_at > clocks[warp].fenced[last.writer])
      fail_at(word, "reads", "with no proxy fence since an ordinary store to it");
    last.async_readers++;
  }
  unfinished_reads++;
}

void Ordering::finish_async_read(u32 warp, Span span) {
  u32 now = clocks[warp].done[warp];
  for (u32 word : words_of(span)) {
    words[word].async_readers--;
    read_at[warp * words.size() + word] = now;
  }
  unfinished_reads--;
}

void Ordering::start_async_write(u32 warp, Span span) {
  for (u32 word : words_of(span)) {
    require_written(warp, word);
    require_unread(warp, word);
    words[word].is_arriving = true;
  }
  unfinished_writes++;
}

void Ordering::finish_async_write(u32 mbarrier, Span span) {
  const Barrier& barrier = barrier_at(mbarrier);
  for (u32 word : words_of(span))
    words[word] = {.written_at = barrier.phases + 1, .writer = u8(barrier.agent)};
  unfinished_writes--;
}
