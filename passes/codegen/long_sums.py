"""Adds up a long loop in blocks. One running total would stop taking in the digits of its terms."""

from collections.abc import Callable, Sequence

from ..loops import dtypes
from ..loops.index import ONE, ZERO, Index, ceil_div, minimum
from .emitter import Emitter
from .writer import Value

# Runs the steps from a start to a stop, or to the end if that is None, and returns the new totals.
Steps = Callable[[Index, Index | None, list[Value]], list[Value]]

_TERMS_IN_A_BLOCK = 1024


def fold_in_blocks(
    e: Emitter,
    reductions: Sequence[str | None],
    totals: list[Value],
    count: Index,
    run: Steps,
    terms_in_a_step: Index = ONE,
) -> list[Value]:
    """A dynamic loop counts as long, whatever its example."""
    sums = [kind == "add" and dtypes.is_float(t.dtype) for kind, t in zip(reductions, totals, strict=True)]
    terms = (count * terms_in_a_step).static
    if not any(sums) or (terms is not None and terms <= 2 * _TERMS_IN_A_BLOCK):
        return run(ZERO, None, totals)
    size = max(_TERMS_IN_A_BLOCK // (terms_in_a_step.static or _TERMS_IN_A_BLOCK), 1)
    block = e.variable("block", ceil_div(count, size))

    def add_block(before: list[Value]) -> list[Value]:
        pairs = list(zip(sums, before, strict=True))
        fresh = [e.constant(0, total.dtype, total.width) if is_sum else total for is_sum, total in pairs]
        parts = run(block.index * size, minimum((block.index + 1) * size, count), fresh)
        return [
            e.combine("add", total, part) if is_sum else part
            for (is_sum, total), part in zip(pairs, parts, strict=True)
        ]

    return e.fold(block, totals, add_block)
