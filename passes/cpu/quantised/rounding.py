"""Rounds activations to 8 bits, in a kernel of their own or inside another."""

from collections.abc import Collection, Sequence

from ...._base.encodings import GROUP
from ...._base.errors import UsageError
from ...loops.domain import volume
from ...loops.expr import Rewriter
from ...loops.index import IndexLike, Var, ceil_div
from ...loops.nodes import Store
from ..arrangement import operations
from ..emitter import CpuEmitter
from .batches import MOST_GROUPS, Batches
from .binary_batches import BinaryBatches
from .nodes import BINARY_BLOCK, BLOCK, Rounding

CYCLES_FOR_A_GROUP = 12


def check_blocks(store: Store, depth: Var, lengths: Collection[int] = (BLOCK, BINARY_BLOCK)) -> None:
    shapes = [(ceil_div(depth.extent, GROUP), length) for length in lengths]
    if store.buffer.shape[-2:] not in shapes or store.indices[-2:] != (depth.index // GROUP, 0):
        words = " or ".join(map(str, lengths))
        raise UsageError(f"rounded values go in blocks of {words} words, as in blocks[i, k // {GROUP}, 0]")


def emit_rounding(e: CpuEmitter, node: Rounding) -> None:
    *rows, depth = node.variables
    check_blocks(node.store, depth)
    groups = ceil_div(depth.extent, GROUP)
    cycles = (
        volume(rows) * groups * (CYCLES_FOR_A_GROUP + operations([node.store]) * GROUP // e.machine.lanes)
    )
    *outer, line = [row for row in rows if row.extent != 1] or [e.variable("line", 1)]
    block, length = _blocks_of(e, line, depth)
    with e.shared_nest([*outer, block], cycles):
        part, store = _part_of(e, line, block, length, node.store)
        round_lines(e, [part], depth, store, store.buffer.shape[-1])


def _blocks_of(e: CpuEmitter, line: Var, depth: Var) -> tuple[Var, int]:
    length = max(MOST_GROUPS // ceil_div(depth.extent, GROUP).example, 1)
    return e.variable("block", ceil_div(line.extent, length)), length


def _part_of(e: CpuEmitter, loop: Var, block: Var, length: int, store: Store) -> tuple[Var, Store]:
    part = e.variable("part", e.block(block.index, length, loop.extent))
    return part, store.rewritten(Rewriter({loop: block.index * length + part.index}))


def round_lines(e: CpuEmitter, lines: Sequence[Var], depth: Var, store: Store, words: IndexLike) -> None:
    """All the groups along `depth`, at each point of `lines`, into blocks of so many `words`."""
    *outer, line = lines
    block, length = _blocks_of(e, line, depth)
    stretch = e.variable("stretch", ceil_div(depth.extent, MOST_GROUPS * GROUP))
    with e.nest([*outer, block, stretch]):
        part, store = _part_of(e, line, block, length, store)
        steps, store = _part_of(e, depth, stretch, MOST_GROUPS * GROUP, store)
        (BinaryBatches if words == BINARY_BLOCK else Batches)(e, part, steps, store).emit()
