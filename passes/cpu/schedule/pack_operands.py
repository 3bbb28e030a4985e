"""Copies a product's operands, at load or ahead of it, into the order that its kernel reads. Exact."""

from ...loops.loop_pass import Log, LoopPass
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ..algorithms import orient
from ..backend import CpuBackend
from ..operands import with_packed_operands


def pack_operands(program: Program, backend: CpuBackend, log: Log) -> None:
    nodes: list[Node] = []
    for node in program.nodes:
        if type(node) is not Contraction:
            nodes.append(node)
            continue
        orient(node)
        *copies, product = with_packed_operands(node, backend.machine)
        for copy in copies:
            log.applied(node, "at load" if copy.at_load else "at each call")
        if not copies:
            log.declined(node, "with so few rows, the kernel copies what it needs as it goes")
        nodes += [*copies, product]
    program.nodes = nodes
    remove_dead_code(program)


PASS = LoopPass("pack-operands", pack_operands)
