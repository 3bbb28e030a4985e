"""A node that reads only weights and literals -> one that runs once, when the module is loaded. Exact."""

from ..codegen.backend import Backend
from ..loops.loop_pass import Log, LoopPass
from ..loops.program import Program
from .phases import hoist_if_constant, pinned_buffers


def hoist_constants(program: Program, backend: Backend, log: Log) -> None:
    pinned = pinned_buffers(program)
    for node in program.nodes:
        if node.at_load or not all(buffer.is_constant for buffer in node.reads):
            continue
        if not pinned.isdisjoint(node.writes):
            log.declined(node, "each call returns or updates its result")
        elif hoist_if_constant(node):
            log.applied(node, "at load")
        else:
            log.declined(node, "it depends on a dynamic size")


PASS = LoopPass("hoist-constants", hoist_constants)
