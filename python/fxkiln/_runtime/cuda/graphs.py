"""Chooses which calls are worth a CUDA graph, and keeps a bounded set of those."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

MOST_GRAPHS = 32
# Of a module without dynamic sizes, whose next call will most likely be the same.
_MADE_AT_ONCE = 2
_CALLS_PER_HALF_LIFE = 1024


class Graphs:
    """Making a graph costs as much as several calls, so only a call that recurs gets one.

    When the set is full, a newcomer must be clearly more frequent than the rarest one there. Otherwise more
    sizes than places would make a graph at every call.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Any] = {}
        self._uses: Counter[Hashable] = Counter()
        self._calls = 0

    def find(self, key: Hashable) -> Any:
        """Counts a call, and returns its graph or None."""
        self._calls += 1
        if self._calls % _CALLS_PER_HALF_LIFE == 0:
            self._uses = Counter({each: uses // 2 for each, uses in self._uses.items() if uses > 1})
        self._uses[key] += 1
        return self._graphs.get(key)

    def deserves_one(self, key: Hashable, is_static: bool) -> bool:
        if len(self._graphs) < MOST_GRAPHS:
            return self._uses[key] > 1 or (is_static and len(self._graphs) < _MADE_AT_ONCE)
        return self._uses[key] >= 2 * self._uses[self._rarest()] + 4

    def keep(self, key: Hashable, graph: Any) -> None:
        if len(self._graphs) == MOST_GRAPHS:
            del self._graphs[self._rarest()]
        self._graphs[key] = graph

    def _rarest(self) -> Hashable:
        return min(self._graphs, key=self._uses.__getitem__)

    def clear(self) -> None:
        self._graphs.clear()
