"""A product's two operands as boxes that TMA can copy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...loops.domain import merge_loops, split_loops
from ...loops.expr import Expr, Rewriter, walk
from ...loops.index import Index, Var
from ...loops.nodes import Contraction
from ...step import Decline
from .boxes import ends_in_zeros, view_of
from .sides import Side
from .tiles import SwizzledTile
from .tma import TileSource


@dataclass(frozen=True)
class BoxedOperands:
    rows: Side
    columns: Side
    depth: Side
    sources: tuple[TileSource, TileSource]


def _indices(values: Sequence[Expr]) -> list[Index]:
    reads = (each for each in walk(values) if each.op in ("load", "nonneg"))
    return [each.address if each.op == "load" else each.indices[0] for each in reads]


class ProductOperands:
    """Over loops that are split until no address divides them, and joined where all walk them as one."""

    def __init__(self, node: Contraction, dtype: str) -> None:
        self._dtype, self._values = dtype, [node.lhs, node.rhs]
        self._m, self._n, k = (self._split(loops) for loops in ([node.m], [node.n], node.k))
        self._k, joined = merge_loops(k, _indices(self._values))
        self._values = list(map(Rewriter(joined), self._values))

    def _split(self, loops: Sequence[Var]) -> list[Var]:
        digits, split = split_loops(loops, _indices(self._values))
        self._values = list(map(Rewriter(split), self._values))
        return digits or [loops[-1]]

    def boxed(self, rows: int, columns: int, depth: int) -> BoxedOperands | Decline:
        declines = []
        for k in reversed(self._k):
            along_k = Side.along_last([*(other for other in self._k if other is not k), k], depth)
            if len(self._k) > 1 and 2 * k.extent.example < depth:
                declines.append(Decline("its operands are contiguous only in short runs"))
                continue
            sides = Side.in_patches(self._m, rows), Side.along_last(self._m, rows)
            left = self._first("left", self._values[0], sides, k, depth)
            right = self._first("right", self._values[1], [Side.along_last(self._n, columns)], k, depth)
            if not isinstance(left, Decline) and not isinstance(right, Decline):
                return BoxedOperands(left[0], right[0], along_k, (left[1], right[1]))
            declines += [each for each in (left, right) if isinstance(each, Decline)]
        return declines[0]

    def _first(
        self, name: str, value: Expr, sides: Sequence[Side], k: Var, depth: int
    ) -> tuple[Side, TileSource] | Decline:
        reasons = []
        for side in dict.fromkeys(sides):
            for tile, box in self._layouts(side, k, depth):
                view = view_of(value, self._dtype, box)
                if isinstance(view, Decline):
                    reasons.append(view.reason)
                elif ends_in_zeros(view.axes[list(box).index(k)], k, depth):
                    return side, TileSource(view, tile)
                else:
                    reasons.append("its last tile would run into other data")
        # One of the two layouts is always the wrong one.
        reason = min(reasons, key=lambda reason: "contiguous" in reason)
        return Decline(f"TMA cannot address its {name} operand: {reason}")

    def _layouts(self, side: Side, k: Var, depth: int) -> Iterator[tuple[SwizzledTile, dict[Var, int]]]:
        tile = SwizzledTile(side.length, depth, self._dtype, along_k=True)
        yield tile, {k: tile.span // 2, **side.tiled}
        if side.is_line:
            tile = SwizzledTile(side.length, depth, self._dtype, along_k=False)
            yield tile, {side.digits[-1]: tile.span // 2, k: depth}
