"""Copies, at load, a constant operand that would otherwise be gathered or converted at every call. Exact."""

from ...loops.expr import Expr
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ...step import Decline
from ..algorithms import pack_weights
from ..backend import GpuBackend


def pack_operands(program: Program, backend: GpuBackend, log: Log) -> None:
    packed: dict[Expr, Expr] = {}

    def rule(node: Node) -> Replacement | Decline | None:
        return pack_weights(node, backend.gpu, backend.tf32, packed) if type(node) is Contraction else None

    replace_nodes(program, log, rule)
    remove_dead_code(program)


PASS = LoopPass("pack-operands", pack_operands)
