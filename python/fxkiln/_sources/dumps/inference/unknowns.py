"""Types with holes, for working out what a dump leaves unsaid."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


class Cell:
    """A size, a dtype, a scalar or a list of size cells. Cells known to be equal are merged."""

    __slots__ = ("_parent", "_value", "default", "watchers")

    def __init__(self, value: Any = None) -> None:
        self._parent: Cell | None = None
        self._value = value
        self.default: int | None = None
        self.watchers: set[int] = set()

    @property
    def root(self) -> "Cell":
        root = self
        while root._parent is not None:
            root = root._parent
        if root is not self:
            self._parent = root
        return root

    @property
    def value(self) -> Any:
        return self.root._value


@dataclass(eq=False)
class Slot:
    """What is known of one value. A tuple has `parts`; anything else but a tensor is a `scalar`."""

    dtype: Cell = field(default_factory=Cell)
    shape: Cell = field(default_factory=Cell)
    scalar: Cell | None = None
    parts: list["Slot"] | None = None

    @property
    def dims(self) -> list[Cell] | None:
        return self.shape.value  # type: ignore[no-any-return]

    @property
    def sizes(self) -> tuple[int, ...] | None:
        sizes = tuple(dim.value for dim in self.dims or ())
        return None if self.dims is None or None in sizes else sizes

    def holes(self) -> list[Cell]:
        if self.parts is not None:
            return [hole for part in self.parts for hole in part.holes()]
        cells = [self.scalar] if self.scalar else [self.dtype, self.shape, *(self.dims or ())]
        return [cell.root for cell in cells if cell.value is None]


class Solver:
    """Merges cells, and queues the statements that wait for them. A contradiction changes nothing:
    tracing the graph reports it later, with the operation that fails."""

    def __init__(self) -> None:
        self.queue: deque[int] = deque()

    def equate(self, first: Cell, second: Cell | int | str) -> None:
        first, second = first.root, (second.root if isinstance(second, Cell) else Cell(second))
        if first is second:
            return
        if first.value is not None and second.value is not None:
            if isinstance(first.value, list) and len(first.value) == len(second.value):
                for one, other in zip(first.value, second.value, strict=True):
                    self.equate(one, other)
            return
        if first.value is not None or (second.value is None and len(first.watchers) > len(second.watchers)):
            first, second = second, first
        first._parent = second
        second.default = second.default or first.default
        if second.value is None:
            second.watchers |= first.watchers
        else:
            self.queue.extend(sorted(first.watchers))
        first.watchers = set()

    def shape(self, slot: Slot, sizes: Sequence[Cell | int | None]) -> None:
        self.equate(slot.shape, Cell([size if isinstance(size, Cell) else Cell(size) for size in sizes]))

    def rank(self, slot: Slot, rank: int) -> list[Cell]:
        """The slot's sizes if it can have this rank; otherwise cells that belong to nothing."""
        if slot.dims is None:
            self.shape(slot, [None] * rank)
        dims = slot.dims or []
        return dims if len(dims) == rank else [Cell() for _ in range(rank)]
