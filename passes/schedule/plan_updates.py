"""Writes the new values of mutated inputs and state over the old ones.

The kernel that computes a value writes it in place if it can run after every other reader of the old
value and after every guard. Otherwise a copy at the end does, so a failed guard changes nothing.
"""

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, same_index, variables_for
from ..loops.dtypes import is_float
from ..loops.expr import load
from ..loops.index import flatten, unflatten
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Check, Map, Node, Product, Store
from ..loops.program import Program

_READ_TOO_EARLY = "the new value is needed before the old one's last reader, or before a guard"
_READS_ELSEWHERE = "the kernel reads other elements of the old value than those that it writes"


def plan_updates(program: Program, backend: Backend, log: Log) -> None:
    if not program.updates:
        return
    _run_guards_early(program)
    producers, readers = program.producers(), program.readers()
    guards = [node for node in program.nodes if isinstance(node, Check) and not node.at_load]
    guards = guards if backend.atomic_updates else []
    places = {node: (place, 0) for place, node in enumerate(program.nodes)}
    overwriters: dict[Buffer, Node] = {}
    copies: list[Node] = []
    for count, (old, new) in enumerate(program.updates.items(), 1):
        if old.numel == 0:
            continue
        first = new.storage
        if first is old:
            continue
        writer = producers[first]
        after = max(
            (places[node] for node in (*readers[old], *guards) if node is not writer), default=(-1, 0)
        )
        followers = [reader for buffer in writer.writes for reader in readers[buffer]]
        followers += [overwriters[b] for b in writer.reads if overwriters.get(b, writer) is not writer]
        place = places[writer] if places[writer] > after else (after[0], count)
        blocked = place != places[writer] and any(places[node] <= place for node in followers)
        if blocked or not reads_only_what_it_writes(writer, old, first):
            log.declined(writer, _READ_TOO_EARLY if blocked else _READS_ELSEWHERE)
            copies.append(_copy(new, old))
            continue
        log.applied(writer, "in place")
        places[writer], overwriters[old], first.overwrites = place, writer, old
    program.nodes = [node for node in sorted(places, key=places.__getitem__) if not _is_no_op(node)] + copies
    for node in program.nodes:
        node.in_place = any(buffer.storage.role in ("input", "state") for buffer in node.writes)


def _run_guards_early(program: Program) -> None:
    """With the integer work that they read: a late guard would hold back every update, and its operands."""
    producers = program.producers()
    early: set[Node] = set()
    for node in reversed(program.nodes):
        if isinstance(node, Check) or node in early:
            sources = (producers[buffer] for buffer in node.reads if buffer in producers)
            early |= {node, *(s for s in sources if not any(is_float(b.dtype) for b in s.writes))}
    places = {node: place for place, node in enumerate(program.nodes)}
    for node in program.nodes:
        if node in early:
            places[node] = max((places[producers[b]] for b in node.reads if b in producers), default=-1)
    program.nodes.sort(key=places.__getitem__)


def reads_only_what_it_writes(writer: Node, old: Buffer, new: Buffer) -> bool:
    reads = [found for found in writer.loads if found.buffer is old]
    if not reads or not isinstance(writer, Map | Product):
        return not reads
    if any(found.buffer is old for operand in writer.operands for found in operand.loads):
        return False
    written = [store.address for store in writer.stores if store.buffer is new]
    return all(any(same_index(found.address, address) for address in written) for found in reads)


def _is_no_op(node: Node) -> bool:
    if not isinstance(node, Map) or len(node.stores) != 1:
        return False
    store = node.stores[0]
    value = store.value
    return value.op == "load" and value.buffer is store.buffer.overwrites


def _copy(new: Buffer, old: Buffer) -> Map:
    variables = variables_for(old.shape)
    indices = indices_of(variables)
    value = load(new, unflatten(flatten(indices, old.shape), new.shape))
    return Map(variables, [Store(Buffer(old.shape, old.dtype, overwrites=old), indices, value)])


PASS = LoopPass("plan-updates", plan_updates)
