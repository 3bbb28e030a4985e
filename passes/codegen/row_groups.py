"""Finds the rows that one unit of a grouped product works on.

However the rows fall into groups, they make no more blocks than one for each group beyond those that all the
rows make together. So a launch has that many slots, and the host need not know the groups.
"""

from typing import NamedTuple

from ..loops.expr import Expr, index_value, lookup, select, substitute
from ..loops.index import ZERO, Index, ceil_div, minimum
from ..loops.nodes import Contraction
from .emitter import Emitter


class RowGroup(NamedTuple):
    batch: Index
    first: Index
    end: Index


def slot_count(node: Contraction, block_rows: int) -> Index:
    return ceil_div(node.m.extent, block_rows) + node.batch.extent - 1


def _start(node: Contraction, batch: Index) -> Expr:
    assert node.starts is not None
    last = node.batch.extent - 1
    start = substitute(node.starts, {node.batch: minimum(batch, last)})
    return select(index_value(batch) <= index_value(last), start, index_value(node.m.extent))


def rows_of(e: Emitter, node: Contraction, batch: Index) -> RowGroup:
    limit = node.m.extent + 1
    first, end = (e.let("edge", lookup(_start(node, batch + n), limit), limit) for n in (0, 1))
    return RowGroup(batch, first, end)


def group_at(e: Emitter, node: Contraction, slot: Index, block_rows: int) -> RowGroup:
    """The slots of group g begin at `first // block_rows + g`, which grows with g, so this bisects."""
    groups, found = node.batch.extent, ZERO
    assert groups.static is not None
    for bit in reversed(range((groups.static - 1).bit_length())):
        probe = e.let("probe", minimum(found + (1 << bit), groups - 1), groups)
        begins = lookup(_start(node, probe), node.m.extent + 1) // block_rows + probe
        chosen = select(index_value(begins) <= index_value(slot), index_value(probe), index_value(found))
        found = e.let("group", lookup(chosen, groups), groups)
    return rows_of(e, node, found)
