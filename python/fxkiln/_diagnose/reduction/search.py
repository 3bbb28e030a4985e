"""The search: first for where the failure is, then for how little of the graph before that it needs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import fx

from ..._base.errors import CallError, UsageError
from ..._base.progress import announce
from ..._graph import stepping
from ..._graph.graph import Graph
from ..._sources.dumps.writing import dump
from ..._sources.dumps.writing.case import Case
from ..trial import first_true
from .failures import Failure

_FIRST_WINDOW = 4


class OutOfTries(Exception):
    pass


def forms(graph: Graph, values: Sequence[Any]) -> Iterator[Case]:
    """The ways to write `graph` as a dump, the one nearest to the source first."""
    for make in (Case.from_source, Case.from_primitives):
        case = make(graph, values)
        try:
            dump.text(case)
        except dump.UnprintableError:
            continue
        yield case


class Search:
    """`improved` hears of each smaller case that has the failure."""

    def __init__(self, failure: Failure, improved: Callable[[Case], None], most_tries: int | None) -> None:
        self.best: Case | None = None
        self.tries = 0
        self._failure, self._improved, self._most_tries = failure, improved, most_tries

    def run(self, starts: Iterator[Case]) -> None:
        """Raises OutOfTries, or returns when no one operation can be cut."""
        for whole in starts:
            if self._narrow_to_suspect(whole):
                break
            if self._accept(whole):
                self._narrow_to_prefix()
                break
        else:
            raise UsageError(
                "the failure does not remain when the graph is written as a dump and read again, "
                "so it depends on something that a dump does not hold, or does not always happen"
            )
        self._cut_in_chunks()
        if self._case.with_role("weight"):
            self._try(self._case, self._case.operations, weights=False)
        if len(self._case.keeping(self._case.operations, exposed=False).results) < len(self._case.results):
            self._try(self._case, self._case.operations, exposed=False)

    @property
    def _case(self) -> Case:
        assert self.best is not None
        return self.best

    def _accept(self, case: Case) -> bool:
        if self.tries == self._most_tries:
            raise OutOfTries
        self.tries += 1
        best = f"; the best has {len(self.best.operations)}" if self.best else ""
        announce("reduce", f"try {len(case.operations)} operations{best}")
        if not self._failure.remains_in(case):
            return False
        self.best = case
        self._improved(case)
        return True

    def _try(self, case: Case, operations: Collection[fx.Node], **options: bool) -> bool:
        try:
            smaller = case.keeping(operations, **options)
            dump.text(smaller)
        except (CallError, dump.UnprintableError):
            return False
        return self._accept(smaller)

    def _narrow_to_suspect(self, whole: Case) -> bool:
        roots = [node for node in whole.operations if stepping.origin(node).node == self._failure.suspect]
        return bool(roots) and self._narrow_to_cone(whole, roots[-1])

    def _narrow_to_prefix(self) -> None:
        whole = self._case
        count = first_true(0, len(whole.operations), lambda n: self._try(whole, whole.operations[:n]))
        if count > 1:
            self._narrow_to_cone(self._case, self._case.operations[-1])

    def _narrow_to_cone(self, case: Case, root: fx.Node) -> bool:
        """Tries `root` with more and more of what it depends on, the nearest first."""
        cone = _nearest_first(case, root)
        low, high = 0, min(_FIRST_WINDOW, len(cone))
        while not self._try(case, cone[:high]):
            if high == len(cone):
                return False
            low, high = high, min(2 * high, len(cone))
        # The smaller case is cheaper to cut, and has the same order.
        found = self._case
        cone = _nearest_first(found, found.operations[-1])
        first_true(low, len(cone), lambda count: self._try(found, cone[:count]))
        return True

    def _cut_in_chunks(self) -> None:
        size = max(len(self._case.operations) // 2 if len(self._case.operations) > 8 else 1, 1)
        while True:
            before, start = len(self._case.operations), 0
            while start < len(operations := self._case.operations) and len(operations) > size:
                if not self._try(self._case, operations[:start] + operations[start + size :]):
                    start += size
            if size == 1 and len(self._case.operations) == before:
                return
            size = max(min(size, len(self._case.operations)) // 2, 1)


def _nearest_first(case: Case, root: fx.Node) -> list[fx.Node]:
    """Each operation comes after all its users in the cone, so that any head of the list is connected."""
    depth = {root: 0}
    for node in reversed(case.operations):
        for producer in case.producers(node) if node in depth else ():
            depth[producer] = max(depth.get(producer, 0), depth[node] + 1)
    return sorted(depth, key=depth.__getitem__)
