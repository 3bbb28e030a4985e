"""Reductions over runs of rows that data chooses, with their sums in registers."""

from functools import partial

from ..codegen.stepwise import reduce_segment
from ..loops import dtypes
from ..loops.domain import volume
from ..loops.expr import Rewriter, walk
from ..loops.index import Index, as_index, ceil_div, minimum
from ..loops.stepwise import Segments
from .emitter import CpuEmitter
from .lanes import narrowed
from .machine import CACHE_LINE_BYTES

_REGISTERS = 8
_ROWS_AHEAD = 12


def emit_segments(e: CpuEmitter, node: Segments) -> None:
    *outer, column = node.variables
    lanes = e.machine.lanes_of(node.store.value.dtype)
    cycles = volume(node.loops) // 4 + volume(node.variables)
    if not outer or column.extent == 1:
        with e.shared_nest(node.variables, cycles * 8):
            reduce_segment(e, node, Rewriter())
        return
    width = narrowed(_REGISTERS * lanes, column.extent, lanes)
    step = e.variable("step", ceil_div(column.extent, width))

    def side_by_side(position: Index) -> None:
        assert e.lanes is not None
        prefetch = partial(_prefetch_rows, e, node, step.index * width, e.lanes.width)
        reduce_segment(e, node, Rewriter({column: position}), e.lanes.width, prefetch)

    with e.shared_nest([*outer, step], cycles):
        e.one_vector(step.index, column.extent, width, side_by_side)


def _prefetch_rows(e: CpuEmitter, node: Segments, first: Index, width: int) -> None:
    """Those of a table, which the processor cannot foresee."""
    column, value = node.variables[-1], node.store.value
    ahead = minimum(node.place.index + _ROWS_AHEAD, node.place.extent - 1)
    under_guards = {found for x in walk([value]) if x.op == "guarded" for found in x.loads}
    for found in value.loads:
        if found.address.lookups and found.address.stride(column) == 1 and found not in under_guards:
            for offset in range(0, width, CACHE_LINE_BYTES // dtypes.SIZES[found.buffer.dtype]):
                at = Rewriter({node.place: ahead, column: first + as_index(offset)})
                e.prefetch(found.buffer, at.index(found.address))
