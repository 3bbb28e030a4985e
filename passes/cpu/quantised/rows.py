"""A row kernel that rounds its results, a few rows at a time, while they are in the level-1 cache."""

from ...loops.domain import volume
from ...loops.expr import Rewriter
from ...loops.index import ONE, Symbol, Var, ceil_div
from ...loops.nodes import Rows
from ..emitter import CpuEmitter
from ..machine import Machine
from ..plans import CpuRowsPlan
from ..rows import emit_one_row
from ..rows_plan import RowsPlanner
from .nodes import RoundedRows
from .rounding import CYCLES_FOR_A_GROUP, check_blocks, round_lines

_ROW = Symbol("rounded.row", 0, 0)
_ROWS_AT_ONCE = 4


class RoundedRowsPlanner(RowsPlanner):
    """Plans one row, whose number is a size that the kernel sets."""

    def __init__(self, node: RoundedRows, machine: Machine) -> None:
        check_blocks(node.store, node.column)
        one = Rewriter({node.row: _ROW.index})
        super().__init__(
            Rows(Var("row", ONE), node.column, [stage.rewritten(one) for stage in node.stages]), machine
        )
        self.whole = node


def emit_rounded_rows(e: CpuEmitter, planner: RoundedRowsPlanner, plan: CpuRowsPlan) -> None:
    node = planner.whole
    block = e.variable("block", ceil_div(node.row.extent, _ROWS_AT_ONCE))
    cycles = volume(node.loops) * (planner.work + CYCLES_FOR_A_GROUP // 2) // e.machine.lanes
    with e.shared_run([block], cycles):
        row = e.variable("row", e.block(block.index, _ROWS_AT_ONCE, node.row.extent))
        number = block.index * _ROWS_AT_ONCE + row.index
        with e.nest([row]):
            e.known[_ROW] = e.index(number)
            emit_one_row(e, planner, plan)
        store = node.store.rewritten(Rewriter({node.row: number}))
        round_lines(e, [row], node.column, store, store.buffer.shape[-1])
