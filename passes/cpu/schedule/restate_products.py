"""Restates a product in the form that suits the CPU, before its epilogue is fused.

The terms stay the same, but may be summed in another order.
"""

from ...loops.buffer import Buffer
from ...loops.lines import Lines
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ...step import Decline
from .. import algorithms, filter_gradient
from ..backend import CpuBackend
from ..pairs import store_as_bf16, wants_pairs


def restate_products(program: Program, backend: CpuBackend, log: Log) -> None:
    made: dict[Lines, Buffer] = {}
    images: dict[Lines, Buffer] = {}

    def with_bf16_operands(node: Node) -> Replacement | None:
        if type(node) is not Contraction or not wants_pairs(node, backend.machine):
            return None
        copies = store_as_bf16(node, made)
        return Replacement("operands in bf16", [*copies, node]) if copies else None

    def with_channels_last(node: Node) -> Replacement | None:
        if type(node) is not Contraction or wants_pairs(node, backend.machine):
            return None
        copies = algorithms.store_channels_last(node, images)
        return None if copies is None else Replacement("channels last", [*copies, node])

    replace_nodes(program, log, _restated)
    replace_nodes(program, log, with_channels_last)
    replace_nodes(program, log, with_bf16_operands)
    remove_dead_code(program)


def _restated(node: Node) -> Replacement | Decline | None:
    if not isinstance(node, Contraction) or node.starts is not None:
        return None
    if node.at_load:
        return Decline("it runs only once, at load")
    return filter_gradient.restate(node) or algorithms.restate(node)


PASS = LoopPass("restate-products", restate_products)
