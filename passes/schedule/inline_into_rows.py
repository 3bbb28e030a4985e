"""After fusion: a cheap value whose readers have all become one row kernel is computed there."""

from ..codegen.backend import Backend
from ..loops.domain import volume
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Map, Rows
from ..loops.program import Program
from .inline import TOO_LARGE, cost, inline_into, is_full
from .phases import pinned_buffers, remove_dead_code

_MOST_REPEATED = 4


def inline_into_rows(program: Program, backend: Backend, log: Log) -> None:
    readers, pinned = program.readers(), pinned_buffers(program)
    for node in program.nodes:
        if not isinstance(node, Map) or len(node.stores) != 1 or not pinned.isdisjoint(node.writes):
            continue
        rows, *others = readers[node.stores[0].buffer] or [node]
        if not isinstance(rows, Rows) or others or rows.at_load != node.at_load:
            continue
        if reason := _obstacle(node, rows):
            log.declined(node, reason)
        else:
            inline_into(rows, node)
            log.applied(node, "inlined")
    remove_dead_code(program)


def _obstacle(node: Map, rows: Rows) -> str | None:
    (store,) = node.stores
    reads = [found.buffer for found in rows.loads].count(store.buffer)
    if reads != 1 or volume(rows.loops) != store.buffer.numel:
        return "its elements are not read once each"
    if not node.is_plain or cost(store.value) > _MOST_REPEATED:
        return "it is more than a little arithmetic"
    return TOO_LARGE if is_full(rows, node) else None


PASS = LoopPass("inline-into-rows", inline_into_rows, optional=True, fuses=True, part_of="inline-maps")
