"""Asks for what a product needs next while its tiles are busy with arithmetic.

Addresses past the end of an operand do no harm: a prefetch never faults.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.expr import Expr, Rewriter
from ..loops.index import Index, Var, as_index
from ..loops.nodes import Product
from .arrangement import accesses
from .emitter import CpuEmitter
from .machine import CACHE_LINE_BYTES
from .packed import Packed, row_and_step
from .packing import runs_along
from .plans import CpuProductPlan
from .tile import Tile

# A shallower tile is done before a prefetch for it could be.
_LEAST_DEPTH = 64
_SMALLEST_OPERAND_BYTES = 64 << 10


def _line(buffer: Buffer) -> int:
    return CACHE_LINE_BYTES // dtypes.SIZES[buffer.dtype]


def prefetch_epilogue(e: CpuEmitter, node: Product, rows: Sequence[Index], left: Index, width: int) -> None:
    """What the epilogue reads and writes for the tile at `rows` and at column `left`."""
    for access in accesses(node.stores):
        address = access.address
        if access.variables >= {node.m, node.n} and address.stride(node.n) == 1 and not address.lookups:
            for row, column in itertools.product(rows, range(0, width, _line(access.buffer))):
                e.prefetch(access.buffer, Rewriter({node.m: row, node.n: left + column}).index(address))


@dataclass(frozen=True)
class Prefetcher:
    e: CpuEmitter
    node: Packed
    plan: CpuProductPlan
    tile: Tile

    def for_epilogue(self, rows: Sequence[Index], left: Index) -> None:
        node, plan = self.node, self.plan
        if plan.block_depth or volume(node.k).example < _LEAST_DEPTH:
            return
        prefetch_epilogue(self.e, node, rows, left, self.tile.width)

    def next_rows(self, lhs: Expr, first: Index, step: Index, steps: int) -> None:
        """The next tile's part of a left operand whose rows are too short for the processor to follow."""
        node, depth = self.node, volume(self.node.k)
        start = row_and_step(lhs.address, node.k)[0]
        streams = not self.plan.by_columns and lhs.buffer.nbytes.example > self.e.machine.cache_bytes // 2
        if streams and not self.plan.block_depth and start.stride(node.m) == depth:
            ahead = Rewriter({node.m: first + self.tile.rows}).index(start) + step * self.tile.rows
            for offset in range(0, steps * self.tile.rows, _line(lhs.buffer)):
                self.e.prefetch(lhs.buffer, ahead + offset)

    def _share_of_panel(
        self, source: Buffer, row: Index, depth: Index, step: Index, steps: int
    ) -> Iterator[Index]:
        """While the tiles pass over one panel, each fetches its part of the next. Yields places there."""
        node, plan = self.node, self.plan
        rows = node.m.extent.example if plan.by_columns else min(plan.block_rows, node.m.extent.example)
        tiles = rows // self.tile.rows
        # With one tile the operand is a plain stream, which suits the processor's own prefetcher better.
        if tiles > 1 and source.nbytes.example >= _SMALLEST_OPERAND_BYTES:
            pace = -(-self.tile.width // tiles)
            for offset in range(0, steps * pace, _line(source)):
                yield (row // self.tile.rows * depth + step) * pace + offset

    def packed_panel(
        self, packed: Buffer, start: Index, row: Index, depth: Index, step: Index, steps: int
    ) -> None:
        """For `steps` of the tile at `row`, which is at `step` of the panel of `depth` from `start`."""
        node, plan = self.node, self.plan
        if plan.by_columns:
            ahead = volume(node.k) * plan.block_columns
        else:
            # With a blocked depth, what follows is the next block of the same panel.
            ahead = (depth if plan.block_depth else volume(node.k)) * self.tile.width
        for place in self._share_of_panel(packed, row, depth, step, steps):
            self.e.prefetch(packed, start + ahead + place)

    def source_panel(self, rhs: Expr, k: Var, left: Index, row: Index, step: Index, steps: int) -> None:
        """The same for an operand that each unit copies: `rhs` over `k`, at the panel from column `left`."""
        node, plan = self.node, self.plan
        if (
            rhs.op != "load"
            or rhs.address.lookups
            or len(node.k) > 1
            or not (plan.by_columns or plan.block_depth)
        ):
            return
        width, depth = self.tile.width, plan.block_depth or k.extent.example
        for place in self._share_of_panel(rhs.buffer, row, as_index(depth), step, steps):
            at = self.e.size(place, 0)
            down, across = (at // width, at % width) if runs_along(rhs, node.n) else (at % depth, at // depth)
            following = {
                k: down + plan.block_depth,
                node.n: left + across + (0 if plan.block_depth else plan.block_columns),
            }
            self.e.prefetch(rhs.buffer, Rewriter(following).index(rhs.address))
