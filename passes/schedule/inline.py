"""How to compute an elementwise value inside a reader, and what that costs."""

from collections import Counter

from ..loops.expr import Expr, Rewriter, substitute, walk
from ..loops.functions import EXPANSIONS
from ..loops.nodes import Map, Node

# These two bound the size of a kernel.
MOST_BUFFERS = 20
_LARGEST_EXPRESSION = 600
_SMALLEST_WINDOW = 9
TOO_LARGE = "the kernel would be too large, or read too many tensors"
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


def is_full(reader: Node, producer: Map) -> bool:
    if len({*reader.reads, *producer.reads}) > MOST_BUFFERS:
        return True
    if any(found.is_tangled for found in reader.loads if found.buffer in producer.writes):
        return True
    return sum(1 for _ in walk(reader.exprs)) > _LARGEST_EXPRESSION
