// What a thread does to memory, as the race checks see it.
#pragma once

enum class Access {
  READ,
  WRITE,
  UNWATCHED,  // Atomics, mbarriers, and what is checked in another way.
};
