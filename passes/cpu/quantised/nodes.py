"""Rounded activations in memory, and the nests that write and read them.

A group is one block of words: its bytes, its scale, and the sum that makes up for the weights' zero. The
buffer is declared as f32[..., group, BLOCK]. A load or store names the first word of a group's block, and
stands for one element of that group.

With binary scales, each half of a group has a power of two as its scale, and the block has BINARY_BLOCK
words. After the bytes, each half has a float whose last bit is worth its scale, and then that float's bits
plus the sum. Products that are added to the second as whole numbers make a float that exceeds the first by
their scaled sum, so nothing is converted or multiplied.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...._base.encodings import GROUP
from ...loops.buffer import Buffer
from ...loops.expr import Expr
from ...loops.index import ZERO, Index, as_index, ceil_div
from ...loops.nodes import Nest, Rows, Store
from ...loops.quantised import QuantisedProduct

WORDS = GROUP // 4
SCALE, OFFSET, BLOCK = WORDS, WORDS + 1, WORDS + 2
HALF, BINARY_BLOCK = GROUP // 2, WORDS + 4
# Binary scales are stored divided by 2 to this power, so that the largest of those floats is finite.
BINARY_BIAS = 19
# Up to this many, a product waits for its weights and not for its arithmetic.
FEW_ROWS = 4


def blocks_for(shape: Sequence[Index], block: int) -> Buffer:
    """For values that are rounded along their last axis."""
    blocks = (*shape[:-1], ceil_div(shape[-1], GROUP), as_index(block))
    return Buffer(blocks, "f32", order=tuple(range(len(blocks))))


def block_of(indices: Sequence[Index]) -> tuple[Index, ...]:
    return (*indices[:-1], indices[-1] // GROUP, ZERO)


@dataclass(eq=False)
class Rounding(Nest):
    """Rounds its store's value, in groups along the last loop."""

    store: Store


@dataclass(eq=False)
class RoundedRows(Rows):
    """Once a row is done, its store's value is rounded, in groups along the columns."""

    store: Store


@dataclass(eq=False)
class Tiled(QuantisedProduct):
    # `lhs` loads from blocks. Otherwise each unit of work rounds the rows that it needs.
    reads_blocks: bool = field(default=False, kw_only=True)
    # The last store is rounded, in groups along n.
    writes_blocks: bool = field(default=False, kw_only=True)
    # `lhs` is rounded as a machine that needs headroom rounds it. A model's own bytes are not.
    has_headroom: bool = field(default=False, kw_only=True)
    has_binary_scales: bool = field(default=False, kw_only=True)  # Of `lhs`.
    # Where this fails, `lhs` is an image's padding, and so zero. It depends on the row and the first tap.
    is_inside: Expr | None = field(default=None, kw_only=True)

    @property
    def block(self) -> int:
        """The words of a group of `lhs`."""
        return BINARY_BLOCK if self.has_binary_scales else BLOCK
