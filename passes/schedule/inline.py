"""Computes an elementwise value inside its readers, so that it is never stored."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..loops.buffer import Buffer
from ..loops.domain import indices_of, volume
from ..loops.expr import Expr, Rewriter, substitute, walk
from ..loops.functions import EXPANSIONS
from ..loops.nodes import Map, Node, Product, Rows
from ..loops.program import Program
from .phases import pinned_buffers

# IREE binds at most 32 buffers to a kernel; the rest are for its results and for guards.
MOST_BUFFERS = 20
_LARGEST_EXPRESSION = 600
_SMALLEST_WINDOW = 9
_MOST_REPEATED = 4
_FREE = frozenset({"const", "load", "index", "nonneg", "guarded", "cast", "round_to", "and", "slot"})


def cost(*values: Expr) -> int:
    """Roughly the instructions beyond those that move and convert data."""
    return sum(
        10 if e.op in EXPANSIONS else (e.op not in _FREE) + any(index.lookups for index in e.indices)
        for e in walk(values)
    )


def is_window(node: Map) -> bool:
    """Whether it reads one tensor at many places. Such a node is quickest in a kernel shaped around that."""
    return max(Counter(found.buffer for found in node.loads).values(), default=0) >= _SMALLEST_WINDOW


def inline_into(reader: Node, producer: Map) -> None:
    (store,) = producer.stores
    replacements = {
        found: substitute(store.value, dict(zip(producer.variables, found.indices, strict=True)))
        for found in reader.loads
        if found.buffer is store.buffer
    }
    reader.rewrite(Rewriter(exprs=replacements))
    reader.inherit(producer)
    # A replacement's own indices may read the buffer too: x[x].
    if store.buffer in reader.reads:
        inline_into(reader, producer)


def inline_maps(program: Program, products_pad: bool = False) -> None:
    """Works backwards, so that each decision sees its readers in their final form."""
    readers, pinned = program.readers(), pinned_buffers(program)
    kept = []
    for node in reversed(program.nodes):
        if not isinstance(node, Map) or len(node.stores) > 1:
            kept.append(node)
            continue
        buffer = node.stores[0].buffer
        if (
            buffer in pinned
            or buffer.order is not None
            or not _is_worth_inlining(node, readers, products_pad)
        ):
            kept.append(node)
            continue
        for reader in readers[buffer]:
            inline_into(reader, node)
        for source in node.reads:
            readers[source] = list(
                dict.fromkeys(r for r in (*readers[source], *readers[buffer]) if r is not node)
            )
    program.nodes = kept[::-1]


def inline_into_rows(program: Program) -> None:
    """After fusion: a cheap value whose readers have all become one row kernel is computed there."""
    readers, pinned = program.readers(), pinned_buffers(program)
    for node in program.nodes:
        if not isinstance(node, Map) or len(node.stores) != 1 or not pinned.isdisjoint(node.writes):
            continue
        (store,), (rows, *others) = node.stores, readers[node.stores[0].buffer] or [node]
        if not isinstance(rows, Rows) or others or rows.at_load != node.at_load:
            continue
        is_read_once = [found.buffer for found in rows.loads].count(store.buffer) == 1
        is_plain = store.indices == indices_of(node.variables) and cost(store.value) <= _MOST_REPEATED
        if (
            is_read_once
            and is_plain
            and volume(rows.loops) == store.buffer.numel
            and not _is_full(rows, node)
        ):
            inline_into(rows, node)


def _is_worth_inlining(node: Map, all_readers: Mapping[Buffer, Sequence[Node]], products_pad: bool) -> bool:
    store = node.stores[0]
    readers, value, work = all_readers[store.buffer], store.value, cost(store.value)
    if any(_is_full(reader, node) for reader in readers):
        return False
    if not value.loads and work <= 8:
        return True
    # A source that nothing else reads need not exist: its kernel can write this node's result instead.
    absorbable = any(
        source.role == "temporary" and len(all_readers[source]) == 1 and source.numel == store.buffer.numel
        for source in node.reads
    )
    is_guarded = any(expr.op == "guarded" for expr in walk([value]))
    if any(isinstance(reader, Product) for reader in readers):
        limit = 0 if node.at_load else 1
        is_readable = not is_guarded or (products_pad and work == 0)
        return len(value.loads) == 1 and work <= limit and is_readable and not absorbable
    uses = [found for reader in readers for found in reader.loads if found.buffer is store.buffer]
    if len(value.loads) == 1 and work == 0:
        return not absorbable or (len(readers) == 1 and (len(uses) == 1 or is_guarded or value.op == "load"))
    if len(readers) > 1 or node.at_load != readers[0].at_load:
        return False
    if is_window(node) and not isinstance(readers[0], Map):
        return False
    # A concatenation or padding visits more points than it reads.
    spread = all(loop in uses[0].variables or loop.extent == 1 for loop in readers[0].loops) if uses else True
    allowance = 4 if spread and len(uses) == 1 and isinstance(readers[0], Map) else 1
    return len(uses) * volume(readers[0].loops).example <= allowance * store.buffer.numel.example


def _is_full(reader: Node, producer: Map) -> bool:
    if len({*reader.reads, *producer.reads}) > MOST_BUFFERS:
        return True
    return sum(1 for _ in walk(reader.exprs)) > _LARGEST_EXPRESSION
