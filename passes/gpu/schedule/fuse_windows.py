"""A convolution, and the depthwise convolution or pooling that reads it -> one Windowed node.

The tensor between the two is never stored.
"""

from ...codegen.limits import bound_by, operand_budget
from ...loops.loop_pass import Log, LoopPass
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...step import Decline
from ..backend import GpuBackend
from ..windows import joined, windows_on


def fuse_windows(program: Program, backend: GpuBackend, log: Log) -> None:
    readers, escaping = program.readers(), program.escaping
    budget = operand_budget(program, backend.device)
    replaced: dict[Node, list[Node]] = {}
    for node in program.nodes:
        if type(node) is not Contraction or len(node.stores) != 1 or node.at_load or node.starts is not None:
            continue
        (between,) = node.writes
        reader, *others = readers[between] or [node]
        if reader in replaced or (windows := windows_on(node, reader)) is None:
            continue
        if others or between in escaping:
            log.declined(node, "the convolution's result has another user")
        elif isinstance(fused := joined(node, windows, backend.gpu, backend.tf32), Decline):
            log.declined(node, fused.reason)
        elif len(bound_by(fused)) > budget:
            log.declined(node, "the kernel would bind too many tensors")
        else:
            replaced |= {node: [], reader: [fused]}
            log.applied(node, "windows")
    program.nodes = [each for node in program.nodes for each in replaced.get(node, [node])]


PASS = LoopPass("fuse-windows", fuse_windows, optional=True, fuses=True)
