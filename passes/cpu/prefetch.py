"""Asks for what a product needs next while its tiles are busy with arithmetic.

Addresses past the end of an operand do no harm: a prefetch never faults.
"""

import itertools
from collections.abc import Iterator, Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.expr import Expr, Rewriter
from ..loops.index import Index, Var, as_index
from .arrangement import accesses
from .emitter import CpuEmitter
from .machine import CACHE_LINE_BYTES
from .matmul_plan import Blocked
from .packing import runs_along

# A shallower tile is done before a prefetch for it could be.
_LEAST_DEPTH = 64
_SMALLEST_OPERAND_BYTES = 64 << 10


def _line(buffer: Buffer) -> int:
    return CACHE_LINE_BYTES // dtypes.SIZES[buffer.dtype]


def for_epilogue(e: CpuEmitter, node: Blocked, rows: Sequence[Index], left: Index) -> None:
    """What the epilogue reads and writes for the tile at `rows` and at column `left`."""
    if node.block_depth or volume(node.k).example < _LEAST_DEPTH:
        return
    for access in accesses(node.stores):
        if (
            access.variables >= {node.m, node.n}
            and access.address.stride(node.n) == 1
            and not access.address.lookups
        ):
            for row, column in itertools.product(rows, range(0, node.tile.width, _line(access.buffer))):
                e.prefetch(
                    access.buffer, Rewriter({node.m: row, node.n: left + column}).index(access.address)
                )


def _share_of_panel(
    node: Blocked, source: Buffer, row: Index, depth: Index, step: Index, steps: int
) -> Iterator[Index]:
    """While the tiles pass over one panel, each fetches its part of the next. Yields places in that."""
    rows = node.m.extent.example if node.by_columns else min(node.block_rows, node.m.extent.example)
    tiles = rows // node.tile.rows
    # With one tile the operand is a plain stream, which the processor's own prefetcher does better on.
    if tiles > 1 and source.nbytes.example >= _SMALLEST_OPERAND_BYTES:
        pace = -(-node.tile.width // tiles)
        for offset in range(0, steps * pace, _line(source)):
            yield (row // node.tile.rows * depth + step) * pace + offset


def packed_panel(
    e: CpuEmitter,
    node: Blocked,
    packed: Buffer,
    start: Index,
    row: Index,
    depth: Index,
    step: Index,
    steps: int,
) -> None:
    """For `steps` of the tile at `row`, which is at `step` of the panel of `depth` that begins at `start`."""
    if node.by_columns:
        ahead = volume(node.k) * node.block_columns
    else:
        # With a blocked depth, what follows is the next block of the same panel.
        ahead = (depth if node.block_depth else volume(node.k)) * node.tile.width
    for place in _share_of_panel(node, packed, row, depth, step, steps):
        e.prefetch(packed, start + ahead + place)


def source_panel(
    e: CpuEmitter, node: Blocked, rhs: Expr, k: Var, left: Index, row: Index, step: Index, steps: int
) -> None:
    """The same for an operand that each unit copies: `rhs` over `k`, at the panel from column `left`."""
    if (
        rhs.op != "load"
        or rhs.address.lookups
        or len(node.k) > 1
        or not (node.by_columns or node.block_depth)
    ):
        return
    width, depth = node.tile.width, node.block_depth or k.extent.example
    for place in _share_of_panel(node, rhs.buffer, row, as_index(depth), step, steps):
        at = e.size(place, 0)
        down, across = (at // width, at % width) if runs_along(rhs, node.n) else (at % depth, at // depth)
        following = {
            k: down + node.block_depth,
            node.n: left + across + (0 if node.block_depth else node.block_columns),
        }
        e.prefetch(rhs.buffer, Rewriter(following).index(rhs.address))
