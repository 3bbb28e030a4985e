"""Small kernels of one kind that do not depend on each other -> one Group, which is one launch. Exact."""

from ...loops.loop_pass import Log, LoopPass
from ...loops.program import Program
from ..backend import GpuBackend
from ..groups import Group, fills_device, grouped


def group_kernels(program: Program, backend: GpuBackend, log: Log) -> None:
    program.nodes = grouped(program, backend.gpu, backend.tf32)
    for node in program.nodes:
        if isinstance(node, Group):
            for _ in node.members[1:]:
                log.applied(node, "shared launch")
        elif fills_device(node) and not node.at_load:
            log.declined(node, "it fills the device alone")


PASS = LoopPass("group-kernels", group_kernels, optional=True, fuses=True)
