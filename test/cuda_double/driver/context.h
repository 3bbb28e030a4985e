// Each device has one context, its primary one, which owns a queue of work.
#pragma once

#include <deque>
#include <functional>

#include "common.h"

using Work = std::function<void()>;

struct Context {
  int device = 0;
  // Runs only when someone waits, so a missing wait reads stale bytes. All the context's streams share it.
  std::deque<Work> queue;
  // Set by a fault in queued work. Every later call returns it, as on a real device.
  Result failure = SUCCESS;

  void finish_work();
};

Context& context_of_device(int device);
Context& current_context();
void finish_work_everywhere();

struct Stream {
  Context* context;
};

// The default streams belong to the current context.
Context& context_of(Stream* stream);

// The most shared memory that a block can ask for.
u32 shared_memory_limit();
