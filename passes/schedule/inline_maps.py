"""Computes an elementwise value inside its readers, so that it is never stored.

A value of a half type is then not rounded on its way to them.
"""

from collections.abc import Collection, Mapping, Sequence

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.expr import walk
from ..loops.index import Apply
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Contraction, Map, Node, Product
from ..loops.program import Program
from .inline import TOO_LARGE, cost, inline_into, is_full, is_window
from .phases import pinned_buffers, remove_dead_code

_ABSORBED = "the kernel that makes its source can write it instead"


def inline_maps(program: Program, backend: Backend, log: Log) -> None:
    """Works backwards, so that each decision sees its readers in their final form."""
    readers, pinned = program.readers(), pinned_buffers(program)
    convolved = {
        b for n in program.nodes if isinstance(n, Contraction) and n.is_convolution for b in n.writes
    }
    inlined: set[Node] = set()
    for node in reversed(program.nodes):
        if not isinstance(node, Map) or not node.is_plain:
            continue
        buffer = node.stores[0].buffer
        if buffer in pinned or buffer.order is not None or not readers[buffer]:
            continue
        if _is_spliced(node) and _is_woven(node, readers[buffer], convolved):
            log.declined(node, "each lane of its reader would choose among the convolutions")
            continue
        if reason := _obstacle(node, readers, backend.products_pad):
            log.declined(node, reason)
            continue
        for reader in readers[buffer]:
            inline_into(reader, node)
        for source in node.reads:
            readers[source] = list(
                dict.fromkeys(r for r in (*readers[source], *readers[buffer]) if r is not node)
            )
        inlined.add(node)
        log.applied(node, "inlined")
    program.nodes = [node for node in program.nodes if node not in inlined]
    remove_dead_code(program)


def _obstacle(node: Map, all_readers: Mapping[Buffer, Sequence[Node]], products_pad: bool) -> str | None:
    """Why the value is better stored, if it is."""
    store = node.stores[0]
    readers, value, work = all_readers[store.buffer], store.value, cost(store.value)
    if any(is_full(reader, node) for reader in readers):
        return TOO_LARGE
    if not value.loads and work <= 8:
        return None
    # A source that nothing else reads need not exist: its kernel can write this node's result instead.
    absorbable = any(
        source.role == "temporary" and len(all_readers[source]) == 1 and source.numel == store.buffer.numel
        for source in node.reads
    )
    is_guarded = any(expr.op == "guarded" for expr in walk([value]))
    if any(isinstance(reader, Product) for reader in readers):
        if _picks_matrices(node):
            return None
        is_readable = not is_guarded or (products_pad and work == 0)
        if len(value.loads) != 1 or work > (0 if node.at_load else 1) or not is_readable:
            return "a product would compute it each time that it reads it"
        return _ABSORBED if absorbable else None
    uses = [found for reader in readers for found in reader.loads if found.buffer is store.buffer]
    if len(value.loads) == 1 and work == 0:
        is_simple = len(readers) == 1 and (len(uses) == 1 or is_guarded or value.op == "load")
        return _ABSORBED if absorbable and not is_simple else None
    if len(readers) > 1:
        return "it has several readers"
    (reader,) = readers
    if node.at_load != reader.at_load:
        return "it is computed once, at load"
    if is_window(node) and not isinstance(reader, Map):
        return "a window is quicker in a kernel of its own"
    if work == 0 and isinstance(reader, Map) and cost(*reader.exprs) == 0 and _is_spliced(reader):
        return None  # Each element of a copy comes from one place, however many it chooses among.
    # A concatenation or padding visits more points than it reads.
    spread = all(loop in uses[0].variables or loop.extent == 1 for loop in reader.loops) if uses else True
    allowance = 4 if spread and len(uses) == 1 and isinstance(reader, Map) else 1
    if len(uses) * volume(reader.loops).example > allowance * store.buffer.numel.example:
        return "its reader would compute each element several times"
    return None


def _picks_matrices(node: Map) -> bool:
    """Whether data says only where each matrix starts, as for an expert's weights or a window on a cache."""
    value = node.stores[0].value
    while value.op in ("cast", "round_to"):
        (value,) = value.args
    lookups = [atom.value for index in value.indices for atom in index.lookups]
    matrix = node.variables[-2:]
    if value.op != "load" or not lookups or len(matrix) < 2 or any(loop.extent == 1 for loop in matrix):
        return False
    return all(found.variables.isdisjoint(matrix) for found in lookups)


def _is_woven(node: Map, readers: Sequence[Node], convolved: Collection[Buffer]) -> bool:
    """Whether it joins convolutions that a reader takes in turn, as a transposed convolution's phases are."""
    uses = [found for reader in readers for found in reader.loads if found.buffer in node.writes]
    atoms = (atom for found in uses for index in found.indices for atom in index.nested_atoms())
    takes_turns = any(isinstance(atom, Apply) for atom in atoms)
    return len(node.reads) > 1 and all(source in convolved for source in node.reads) and takes_turns


def _is_spliced(node: Map) -> bool:
    return node.is_plain and node.stores[0].value.op == "guarded"


PASS = LoopPass("inline-maps", inline_maps, optional=True, fuses=True)
