"""How m, n or k of a product is cut into tiles that are boxes in memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ...loops.domain import extents_of
from ...loops.expr import TRUE, Expr, nonneg
from ...loops.index import Index, Var, ceil_div, flatten, product, unflatten
from ..emitter import GpuEmitter

_MOST_TILED_DIGITS = 3


@dataclass(frozen=True)
class Side:
    """A loop as its digits, the outermost first, such as a convolution's image, row and column.

    A tile takes `box` of each digit. It has `length` places, of which the box may leave the last unused.
    """

    digits: tuple[Var, ...]
    box: tuple[int, ...]
    length: int

    @staticmethod
    def along_last(digits: Sequence[Var], length: int) -> "Side":
        return Side(tuple(digits), (*[1] * (len(digits) - 1), length), length)

    @staticmethod
    def in_patches(digits: Sequence[Var], length: int) -> "Side":
        """With the box that needs the fewest tiles."""
        plain = Side.along_last(digits, length)
        box = _best_box(tuple(digit.extent.example for digit in digits[-_MOST_TILED_DIGITS:]), length)[1]
        patches = Side(tuple(digits), (*[1] * (len(digits) - len(box)), *box), length)
        return patches if patches.count.example < plain.count.example else plain

    @property
    def tiled(self) -> dict[Var, int]:
        """The innermost first."""
        pairs = zip(self.digits[::-1], self.box[::-1], strict=True)
        return {digit: extent for digit, extent in pairs if extent > 1}

    @property
    def is_line(self) -> bool:
        """Whether a tile is a run of the last digit."""
        return self.box[-1] == self.length

    @property
    def _counts(self) -> list[Index]:
        return [ceil_div(digit.extent, extent) for digit, extent in zip(self.digits, self.box, strict=True)]

    @property
    def count(self) -> Index:
        return product(self._counts)

    def corner(self, g: GpuEmitter, tile: Index) -> dict[Var, Index]:
        parts = zip(self.digits, unflatten(tile, self._counts), self._counts, self.box, strict=True)
        return {digit: g.let("tile", number, count) * extent for digit, number, count, extent in parts}

    def position(
        self, g: GpuEmitter, corner: Mapping[Var, Index], place: Index, width: int = 1
    ) -> tuple[Index, Expr]:
        """The loop's value at `width` places of a tile, safe to read at, and whether it has any there."""
        inside, digits = TRUE, []
        if math.prod(self.box) < self.length:
            place, inside = g.clamped(place, Index({(): math.prod(self.box)}))
        offsets = unflatten(place, [Index({(): extent}) for extent in self.box])
        for digit, offset in zip(self.digits, offsets, strict=True):
            lanes = width if digit is self.digits[-1] else 1
            runs = digit.extent // lanes
            run = (corner[digit] + offset) // lanes
            if offset != 0 and nonneg(runs - 1 - run) is not TRUE:
                run, is_inside = g.clamped(run, runs)
                inside &= is_inside
            digits.append(run * lanes + g.lane(lanes))
        return flatten(digits, extents_of(self.digits)), inside


@cache
def _best_box(extents: tuple[int, ...], length: int) -> tuple[int, tuple[int, ...]]:
    """The number of tiles, and the box. Of those that need as many, the one with the longest rows."""
    if not extents:
        return 1, ()
    options = []
    for last in range(max(min(extents[-1], length), 1), 0, -1):
        count, box = _best_box(extents[:-1], length // last)
        options.append((count * -(-extents[-1] // last), (*box, last)))
    return min(options, key=lambda option: option[0])
