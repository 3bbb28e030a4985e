"""Restates a product in the form that suits the CPU, before its epilogue is fused.

The terms stay the same, but may be summed in another order.
"""

from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ...step import Decline
from .. import algorithms, filter_gradient
from ..backend import CpuBackend


def restate_products(program: Program, backend: CpuBackend, log: Log) -> None:
    replace_nodes(program, log, _restated)
    remove_dead_code(program)


def _restated(node: Node) -> Replacement | Decline | None:
    if not isinstance(node, Contraction) or node.starts is not None:
        return None
    if node.at_load:
        return Decline("it runs only once, at load")
    return filter_gradient.restate(node) or algorithms.restate(node)


PASS = LoopPass("restate-products", restate_products)
