"""Device memory by address, and the pool that keeps some of it between calls."""

import collections
import functools
import heapq
import threading
from collections.abc import Callable
from typing import Any, Protocol

from ..device import IREE_ERRORS

# Kept idle at most, beyond what one of the last calls took.
_IDLE_BYTES = 128 << 20
_REMEMBERED_CALLS = 16
_SMALLEST_BLOCK = 512


class Memory:
    """`length` bytes at `address`. They are valid for as long as this object lives."""

    __slots__ = ("_release", "address", "is_shared", "length")

    def __init__(self, address: int, length: int, release: "Callable[[Memory], None] | None" = None) -> None:
        self.address = address
        self.length = length
        self.is_shared = False  # Whether another library has seen it, and may have queued work on it.
        self._release = release

    def __del__(self) -> None:
        if self._release:
            self._release(self)


def capacity_for(length: int) -> int:
    """One of eight sizes between two powers of two, so that a block also serves similar lengths."""
    step = max(1 << max(length.bit_length() - 4, 0), _SMALLEST_BLOCK)
    return max(length + -length % step, step)


class Source(Protocol):
    def allocate(self, capacity: int) -> tuple[int, Any]:
        """An address, and the IREE buffer that owns it."""

    def dispose(self, owners: list[Any]) -> None: ...

    def wait_for_other_libraries(self) -> None: ...


class Pool:
    """Hands out the lowest free address of a size, so that like calls meet the same addresses again."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._owners: dict[int, Any] = {}
        # Heaps of addresses by capacity, the one that has been left alone for longest first.
        self._idle: dict[int, list[int]] = {}
        self._idle_bytes = 0
        self._returned: collections.deque[tuple[int, int, bool]] = collections.deque()
        self._may_be_in_use = False
        self._demands = collections.deque([0], _REMEMBERED_CALLS)

    def expect(self, length: int) -> None:
        """A call takes this much, and is likely to be repeated."""
        self._demands.append(length)

    def take(self, length: int) -> Memory:
        capacity = capacity_for(length)
        with self._lock:
            self._collect()
            if self._may_be_in_use:
                self._wait()
            if free := self._idle.get(capacity):
                address = heapq.heappop(free)
                self._idle_bytes -= capacity
            else:
                address, owner = self._allocate(capacity)
                self._owners[address] = owner
        return Memory(address, length, functools.partial(self._give_back, capacity))

    def wait_for_other_libraries(self) -> None:
        with self._lock:
            self._collect()
            self._wait()

    def _wait(self) -> None:
        self._source.wait_for_other_libraries()
        self._may_be_in_use = False

    def _allocate(self, capacity: int) -> tuple[int, Any]:
        try:
            return self._source.allocate(capacity)
        except IREE_ERRORS:
            self._shrink(0)
            return self._source.allocate(capacity)

    def release_idle(self) -> None:
        with self._lock:
            self._collect()
            self._shrink(0)

    def _give_back(self, capacity: int, memory: Memory) -> None:
        """The garbage collector may call this on any thread, even one that holds the lock."""
        self._returned.append((memory.address, capacity, memory.is_shared))
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            address, capacity, is_shared = self._returned.popleft()
            self._idle[capacity] = free = self._idle.pop(capacity, [])
            heapq.heappush(free, address)
            self._idle_bytes += capacity
            self._may_be_in_use |= is_shared
        if self._idle_bytes > _IDLE_BYTES:
            self._shrink(_IDLE_BYTES + max(self._demands.copy()))

    def _shrink(self, limit: int) -> None:
        owners = []
        for capacity, free in self._idle.items():
            while free and self._idle_bytes > limit:
                owners.append(self._owners.pop(free.pop()))
                self._idle_bytes -= capacity
        if owners:
            self._source.dispose(owners)
