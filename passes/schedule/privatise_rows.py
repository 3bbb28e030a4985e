"""What a Rows kernel makes only for its own later stages -> a local buffer, outside the workspace. Exact."""

from ..codegen.backend import Backend
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Rows
from ..loops.program import Program


def privatise_rows(program: Program, backend: Backend, log: Log) -> None:
    readers, escaping = program.readers(), program.escaping
    for node in program.nodes:
        for buffer in node.writes if isinstance(node, Rows) else ():
            if not readers[buffer] and buffer not in escaping:
                buffer.role = "local"
                log.applied(node, "local")
            elif any(found.buffer is buffer for found in node.loads):
                log.declined(node, "a value that its stages share is also needed outside the kernel")


PASS = LoopPass("privatise-rows", privatise_rows)
