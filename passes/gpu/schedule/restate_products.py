"""Restates products in the form that a GPU runs best.

A deep product may be summed in another order. Operands of a half type are rounded, as they are in eager.
"""

from ...loops.loop_pass import Log, LoopPass, replace_nodes
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ..algorithms import restated
from ..backend import GpuBackend


def restate_products(program: Program, backend: GpuBackend, log: Log) -> None:
    replace_nodes(program, log, lambda node: restated(node, backend.gpu, backend.tf32))
    remove_dead_code(program)


PASS = LoopPass("restate-products", restate_products)
