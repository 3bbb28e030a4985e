"""Keeps a software Vulkan device from taking processors that other work needs.

IREE 3.14 has a thread for each queue that waits for either of two semaphores. Lavapipe serves such a wait by
polling, so those threads spin for as long as the device is open, whether or not it has work.
"""

import contextlib
import os
from collections.abc import Iterator

_QUEUES = 2
_LOWEST_PRIORITY = 19


def _threads() -> list[str]:
    """In the order in which they started."""
    try:
        return os.listdir("/proc/self/task")
    except OSError:
        return []


@contextlib.contextmanager
def lowering_pollers() -> Iterator[None]:
    """Around the opening of a device, whose last act is to start those threads."""
    before = set(_threads())
    yield
    for thread in [thread for thread in _threads() if thread not in before][-_QUEUES:]:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, int(thread), _LOWEST_PRIORITY)
