// What a thread does to memory, as the race checks see it.
#pragma once

enum class Access {
  READ,
  WRITE,
  UNWATCHED,  // Atomics, and the work of Hopper's copy engine.
};
