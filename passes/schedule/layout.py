"""Gives each intermediate the axis order of what it is computed from.

A convolution writes channels last, so that order spreads through a network with no transposing kernel.
"""

from collections.abc import Iterable

from ..loops.domain import order_loops
from ..loops.expr import Expr
from ..loops.index import Index
from ..loops.nodes import AlongAxis, Map, Node, Reduce
from ..loops.program import Program
from .phases import pinned_buffers


def main_addresses(loads: Iterable[Expr]) -> list[Index]:
    """The addresses that matter most first: of larger buffers, and of those computed here."""

    def weight(found: Expr) -> tuple[int, int, bool]:
        return len(found.variables), found.buffer.numel.example, found.buffer.role == "temporary"

    return [found.address for found in sorted(loads, key=weight, reverse=True)]


def choose_layout(node: Node) -> None:
    for buffer in node.writes:
        if buffer.order is None and isinstance(node, Map | Reduce | AlongAxis):
            ordered = order_loops(node.variables, main_addresses(node.loads)[:1])
            buffer.order = tuple(node.variables.index(variable) for variable in ordered)


def choose_layouts(program: Program) -> None:
    pinned = pinned_buffers(program)
    for node in program.nodes:
        if pinned.isdisjoint(node.writes):
            choose_layout(node)
