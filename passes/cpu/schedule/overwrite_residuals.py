"""y = product + x -> the same, stored over x, if x is large and nothing reads it later.

Each line of the result is then already in the cache when it is written, and one tensor fewer passes through.
"""

from collections import Counter

from ...loops.buffer import Buffer
from ...loops.loop_pass import Log, LoopPass
from ...loops.nodes import Product
from ...loops.program import Program
from ...schedule.plan_updates import reads_only_what_it_writes
from ..backend import CpuBackend


def overwrite_residuals(program: Program, backend: CpuBackend, log: Log) -> None:
    readers = program.readers()
    touched = {buffer for node in program.nodes for buffer in (*node.reads, *node.writes)}
    # What is updated in place already has its readers in an order that this pass does not look at.
    barred = program.escaping | {b for each in touched if each.overwrites for b in (each, each.overwrites)}
    writers = Counter(buffer for node in program.nodes for buffer in node.writes)

    def is_free(buffer: Buffer) -> bool:
        is_large = 8 * buffer.nbytes.example >= backend.machine.cache_bytes
        return is_large and buffer.role == "temporary" and buffer not in barred and writers[buffer] == 1

    for node in program.nodes:
        if not isinstance(node, Product) or node.at_load:
            continue
        pairs = (
            (old, new)
            for old in node.reads
            for new in node.writes
            if is_free(old) and is_free(new) and readers[old][-1] is node
            if (old.dtype, old.numel) == (new.dtype, new.numel) and reads_only_what_it_writes(node, old, new)
        )
        if pair := next(pairs, None):
            pair[1].overwrites = pair[0]
            log.applied(node, "over its addend")


PASS = LoopPass("overwrite-residuals", overwrite_residuals, optional=True)
