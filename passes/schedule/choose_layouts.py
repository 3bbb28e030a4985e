"""Gives each intermediate the axis order of what it is computed from. Exact.

A convolution writes channels last, so that order spreads through a network with no transposing kernel.
"""

from ..codegen.backend import Backend
from ..loops.loop_pass import Log, LoopPass
from ..loops.program import Program
from .layout import preferred_orders
from .phases import pinned_buffers


def choose_layouts(program: Program, backend: Backend, log: Log) -> None:
    pinned = pinned_buffers(program)
    for node in program.nodes:
        is_free = pinned.isdisjoint(node.writes)
        for buffer, order in preferred_orders(node).items():
            is_row_major = list(order) == sorted(order)
            if is_free and buffer.order is None:
                buffer.order = order
                log.applied(node, "row-major" if is_row_major else "as its source")
            elif not is_free and not is_row_major:
                log.declined(node, "a result, or the target of a scatter, stays row-major")


PASS = LoopPass("choose-layouts", choose_layouts)
