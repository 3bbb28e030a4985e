"""The choices that shape a CPU kernel.

`lanes_along` and `transposed_along` count a kernel's loops from the outermost, in `arrange`'s order.
"""

from dataclasses import dataclass
from typing import Literal

from ..loops.nodes import Plan


@dataclass(frozen=True, kw_only=True)
class CpuMapPlan(Plan):
    lanes_along: int = 0
    width: int  # Elements in one step of that loop.
    transposed_along: int | None = None  # Loads that run along this loop are transposed in registers.
    run: int = 0  # If not zero, threads share the lanes' loop too, in runs of this length.
    windows: int = 0  # If not zero, this many turns of the next loop out are computed together.


@dataclass(frozen=True, kw_only=True)
class CpuRowsPlan(Plan):
    lanes_along: int = 0  # The loops over rows come before those over columns.
    width: int


@dataclass(frozen=True, kw_only=True)
class CpuProductPlan(Plan):
    """A unit of work is `block_rows` by `block_columns` results, summed a register tile at a time.

    The loops of `k` before `blocked_loop`, and blocks of `block_depth` of that one, are summed in turn.
    """

    instruction: str
    tile_rows: int
    tile_vectors: int
    block_rows: int
    block_columns: int
    blocked_loop: int = 0
    block_depth: int = 0  # Zero if the depth is not blocked.
    lhs_copy: Literal["rows", "columns"] | None = None  # How a unit lays out its own copy.
    by_columns: bool = False  # Whether consecutive units share their columns, and not their rows.
    stores_from_registers: bool = False  # Otherwise the epilogue runs over a block in scratch memory.


@dataclass(frozen=True, kw_only=True)
class CpuAttentionPlan(Plan):
    """A unit of work takes `queries` past all keys, `keys` at a time."""

    instruction: str
    tile_rows: int  # Of both products.
    score_vectors: int
    value_vectors: int
    queries: int
    keys: int
    skips_hidden_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class CpuStreamPlan(Plan):
    """Attention whose few queries, `tile_rows` at a time, meet each block of `keys` where it lies."""

    tile_rows: int
    keys: int
