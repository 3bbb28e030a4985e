"""The order of axes and loops that suits what a node reads."""

from collections.abc import Iterable

from ..loops.buffer import Buffer
from ..loops.domain import order_loops
from ..loops.expr import Expr
from ..loops.index import Index
from ..loops.nodes import AlongAxis, Map, Node, Reduce


def main_addresses(loads: Iterable[Expr]) -> list[Index]:
    """The addresses that matter most first: of larger buffers, and of those computed here."""

    def weight(found: Expr) -> tuple[int, int, bool]:
        return len(found.variables), found.buffer.numel.example, found.buffer.role == "temporary"

    return [found.address for found in sorted(loads, key=weight, reverse=True)]


def preferred_orders(node: Node) -> dict[Buffer, tuple[int, ...]]:
    """For each result that has an axis for each loop, the order of the node's main source."""
    if not isinstance(node, Map | Reduce | AlongAxis):
        return {}
    ordered = order_loops(node.variables, main_addresses(node.loads)[:1])
    order = tuple(node.variables.index(variable) for variable in ordered)
    return {buffer: order for buffer in node.writes if len(buffer.shape) == len(order)}
