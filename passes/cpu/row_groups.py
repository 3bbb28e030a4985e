"""A grouped product as an ordinary one, whose rows are sizes that each unit of work sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..codegen.row_groups import group_at, slot_count
from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index, Symbol, Var, ceil_div, maximum
from .emitter import CpuEmitter
from .packed import Packed

_FIRST = Symbol("group.first", 0, 0)


def _count(node: Packed) -> Symbol:
    return Symbol("group.rows", 1, max(ceil_div(node.m.extent, node.batch.extent).example, 1))


def one_group(node: Packed) -> Packed:
    if node.starts is None:
        return node
    view = replace(node, m=Var("group_row", _count(node).index))
    view.rewrite(Rewriter({node.m: _FIRST.index + view.m.index}))
    return view


@contextmanager
def shared_groups(
    e: CpuEmitter, node: Packed, block_rows: int, row_block: Var, column_block: Var, cycles: Index
) -> Iterator[None]:
    """As `shared_run` over the batch and the two blocks of `one_group(node)`."""
    slot = e.variable("slot", slot_count(node, block_rows))
    cycles = cycles.replace(lambda atom: node.m.extent // node.batch.extent if atom == _count(node) else None)
    with e.shared_run([slot, column_block], cycles):
        batch, first, end = group_at(e, node, slot.index, block_rows)
        block = maximum(slot.index - batch - first // block_rows, 0)
        for atom, value in (
            (node.batch, batch),
            (row_block, block),
            (_FIRST, first),
            (_count(node), end - first),
        ):
            e.known[atom] = e.index(value)
        with e.when(e.value(nonneg(end - first - 1 - block * block_rows))):
            yield
