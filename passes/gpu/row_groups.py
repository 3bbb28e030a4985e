"""Tiles of a grouped product. They lie where an ordinary product's would, so every access stays aligned.

A tile that several groups meet in is computed once for each, and each stores only its own rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..codegen.row_groups import group_at, rows_of
from ..loops.expr import Expr, nonneg
from ..loops.index import Index
from ..loops.nodes import Contraction, Product
from .emitter import GpuEmitter


@contextmanager
def tile_of_group(g: GpuEmitter, node: Contraction, slot: Index, rows: int) -> Iterator[tuple[Index, Index]]:
    """Yields the batch and the number of the tile, unless the slot has no rows."""
    batch, first, end = group_at(g, node, slot, rows)
    tile = slot - batch
    with g.where(nonneg(tile) & nonneg(end - 1 - first) & nonneg(end - 1 - tile * rows)):
        yield batch, tile


def own_rows(g: GpuEmitter, node: Product, batch: Index) -> tuple[Callable[[Index], Expr], bool]:
    """The test for the rows that `batch` stores, and whether those may start and end anywhere."""
    if not isinstance(node, Contraction) or node.starts is None:
        return lambda row: nonneg(node.m.extent - 1 - row), False
    _, first, end = rows_of(g, node, batch)
    return lambda row: nonneg(row - first) & nonneg(end - 1 - row), True
