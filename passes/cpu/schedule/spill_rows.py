"""Moves to the workspace what a Rows kernel keeps between sweeps, if scratch may be too small. Exact."""

from ...loops.loop_pass import Log, LoopPass
from ...loops.nodes import Rows
from ...loops.program import Program
from ..backend import CpuBackend
from ..sweeps import held_between_sweeps, overflows


def spill_rows(program: Program, backend: CpuBackend, log: Log) -> None:
    for node in program.nodes:
        if not isinstance(node, Rows) or not (held := held_between_sweeps(node)):
            continue
        if not overflows(node, held, backend.machine):
            log.declined(node, "its rows fit in scratch memory")
            continue
        for buffer in held:
            buffer.role = "derived" if node.at_load else "temporary"
        log.applied(node, "spill")


PASS = LoopPass("spill-rows", spill_rows)
