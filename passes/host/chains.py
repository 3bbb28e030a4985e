"""Joins the short kernels of a repeated layer into a few launches, since each costs microseconds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from ..codegen.limits import LIMITS
from ..loops.buffer import Buffer
from ..loops.nodes import Node
from .launches import Launch, Library


def chained(library: Library, nodes: Sequence[Node], guarded: bool) -> list[Launch]:
    is_short = [library.backend.is_worth_chaining(node) for node in nodes]
    cuts = _cuts(library, nodes, is_short, guarded) if any(is_short) else range(len(nodes) + 1)
    return [each for first, end in pairwise(cuts) for each in _joined(library, nodes[first:end], guarded)]


def _cuts(library: Library, nodes: Sequence[Node], is_short: Sequence[bool], guarded: bool) -> list[int]:
    """A kernel that once begins a chain always does, so that layers are cut alike and share their code."""
    kernels = [library.kernel(node, guarded) for node in nodes]
    sources = [kernel.source for kernel in kernels]
    uses, firsts = Counter(sources), set[tuple[int, str]]()
    labels = [label for _, repeated in groupby(sources) for label in enumerate(repeated)]
    joins = [short and uses[source] > 1 for short, source in zip(is_short, sources, strict=True)]
    most_bound = LIMITS[library.backend.device].bindings

    def starts() -> Iterator[int]:
        bound: set[Buffer] = set()
        for position, kernel in enumerate(kernels):
            bound.update(kernel.buffers)
            follows = position > 0 and joins[position - 1] and joins[position]
            if not follows or labels[position] in firsts or len(bound) > most_bound:
                firsts.add(labels[position])
                bound = set(kernel.buffers)
                yield position

    list(starts())  # This finds `firsts`.
    return [*starts(), len(nodes)]


def _joined(library: Library, nodes: Sequence[Node], guarded: bool) -> list[Launch]:
    if len(nodes) == 1:
        return [library.launch(nodes[0], guarded)]
    if whole := library.chain(nodes, guarded):
        return [whole]
    middle = len(nodes) // 2
    return [*_joined(library, nodes[:middle], guarded), *_joined(library, nodes[middle:], guarded)]
