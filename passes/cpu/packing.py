"""Copies into scratch memory, in the order that a kernel then reads it."""

from collections.abc import Sequence

from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of
from ..loops.expr import Expr, substitute
from ..loops.index import Index, IndexLike, Var, ceil_div, flatten, minimum
from .emitter import CpuEmitter


def runs_along(value: Expr, loop: Var) -> bool:
    """Whether a vector of `value` along `loop` is made from whole vectors in memory."""
    return all(found.address.stride(loop) in (0, 1) for found in value.loads)


def transpose_into(
    e: CpuEmitter, target: Buffer, start: IndexLike, pitch: IndexLike, row: Var, column: Var, value: Expr
) -> None:
    """target[start + row * pitch + column] = value, which is read along `row`.

    Whole squares are written, so the target needs room for both extents rounded up to the lanes.
    """
    lanes = e.machine.lanes
    square = e.variable("square", ceil_div(column.extent, lanes))

    def copy(position: Index, _: list[Value]) -> list[Value]:
        vectors = [
            e.broadcast(e.value(substitute(value, {row: position, column: source})), lanes)
            for source in sources
        ]
        first = _without_lane(e, position)
        with e.vector(lanes) as lane:
            for offset, vector in enumerate(e.transposed(vectors)):
                e.store(target, (first + offset) * pitch + square.index * lanes + lane + start, vector)
        return []

    with e.nest([square]):
        sources = [square.index * lanes + offset for offset in range(lanes)]
        if column.extent % lanes != 0:
            sources = [
                e.let("source", minimum(source, column.extent - 1), column.extent) for source in sources
            ]
        e.vector_fold(row.extent, lanes, [], copy)


def _without_lane(e: CpuEmitter, position: Index) -> Index:
    assert e.lanes is not None
    return position - e.lanes.lane.index


def pack_panels(
    e: CpuEmitter, target: Buffer, width: int, panel_size: int, depth: Sequence[Var], column: Var, value: Expr
) -> None:
    """Lays out value(depth, column) as panels of `width` columns, each `panel_size` elements after the last.

    The target needs `slack` elements after its last panel.
    """
    k = flatten(indices_of(depth), extents_of(depth))
    if runs_along(value, column) or not runs_along(value, depth[-1]) or width % e.machine.lanes:

        def copy(position: Index) -> None:
            address = position // width * panel_size + k * width + position % width
            e.store(target, address, e.value(substitute(value, {column: position})))

        with e.nest(depth):
            e.vectors(column.extent, width, copy)
        return
    panel = e.variable("panel", ceil_div(column.extent, width))
    with e.nest([panel]):
        inside = e.variable("column", e.block(panel.index, width, column.extent))
        placed = substitute(value, {column: panel.index * width + inside.index})
        with e.nest(depth[:-1]):
            start = panel.index * panel_size + (k - depth[-1].index) * width
            transpose_into(e, target, start, width, depth[-1], inside, placed)


def slack(e: CpuEmitter, width: int) -> int:
    return e.machine.lanes * width
