"""Products by a warpgroup, of 64 rows by up to 256 columns, which run while its threads do other work.

A thread's sums are a flat list of f32 values. Sum `i` is in row `warp % 4 * 16 + lane // 4 + i // 2 % 2 * 8`
and column `i // 4 * 8 + lane % 4 * 2 + i % 2`. With several blocks of 64 rows, their lists follow each other.
"""

from collections.abc import Sequence

from ...codegen.arithmetic import convert, operation
from ...codegen.writer import Value
from ...loops.index import IndexLike
from ..cuda import CudaEmitter
from .tiles import PlacedTile

ROWS, DEPTH = 64, 16
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def _descriptor(g: CudaEmitter, placed: PlacedTile, row: IndexLike, k: int) -> Value:
    """The fields count 16 bytes: the start, then the steps to the next panel and to the next eight lines."""
    tile = placed.tile
    start = (placed.address + tile.offset(row, 0)) // 16
    constant = start.terms.get((), 0)
    to_next_panel = 1 if tile.along_k else tile.lines * tile.span // 16
    low = constant + tile.offset(0, k).example // 16 + (to_next_panel << 16)
    high = 8 * tile.span // 16 | _SWIZZLE_MODES[tile.span] << 30
    # Added in 32 bits, since nothing carries. An address's high bits are its workgroup's place in a cluster.
    word = operation(g, "add", g.index((start - constant) % 2**14), g.constant(low, "i32"))
    return operation(g, "or", convert(g, g.bits_as(word, "u32"), "u64"), g.constant(high << 32, "u64"))


def as_left_operand(g: CudaEmitter, sums: Sequence[Value], dtype: str) -> list[Value]:
    """Rounds sums to the words of another product's left operand, whose k is their columns."""
    return [g.pack_halves(sums[n : n + 2], dtype) for n in range(0, len(sums), 2)]


def start_product(
    g: CudaEmitter,
    lhs: PlacedTile | Sequence[Value],
    rhs: PlacedTile,
    sums: Sequence[Value] | None,
    first_rows: Sequence[IndexLike] = (0,),
) -> list[Value]:
    """Starts one group, over the whole depth and all rows of `rhs`, for a block at each of `first_rows`.

    `lhs` is a tile, or words from `as_left_operand`. Without `sums` it starts from zero. Until they come
    out of `await_products`, the results may only be given to this function again.
    """
    tile, steps = rhs.tile, range(0, rhs.tile.depth, DEPTH)
    each, count = tile.rows // 2, tile.rows // 2 * len(first_rows)
    operands: list[Value] = []

    def named(*values: Value) -> str:
        operands.extend(values)
        return ", ".join(f"${count + n}" for n in range(len(operands) - len(values), len(operands)))

    name = f"wgmma.mma_async.sync.aligned.m{ROWS}n{tile.rows}k{DEPTH}.f32.{tile.dtype}.{tile.dtype}"
    lines = ["wgmma.fence.sync.aligned"]
    for k in steps:
        right = named(_descriptor(g, rhs, 0, k))
        for block, row in enumerate(first_rows):
            if isinstance(lhs, PlacedTile):
                left, transposes = named(_descriptor(g, lhs, row, k)), f"{int(not lhs.tile.along_k)}, "
            else:
                first = (block * tile.depth + k) // 4
                left, transposes = f"{{{named(*lhs[first : first + 4])}}}", ""
            own = ", ".join(f"${block * each + n}" for n in range(each))
            adds = int(sums is not None or k > 0)
            lines.append(
                f"{name} {{{own}}}, {left}, {right}, {adds}, 1, 1, {transposes}{int(not tile.along_k)}"
            )
    text = "; ".join([*lines, "wgmma.commit_group.sync.aligned"])
    return g.ptx(text, operands, ["f32"] * count, initial=sums or ())


def await_products(g: CudaEmitter, unfinished: int, sums: Sequence[Value] = ()) -> list[Value]:
    """Waits for all groups but the last `unfinished`. Returns `sums`, of those that are over, fit to read."""
    return g.ptx(f"wgmma.wait_group.sync.aligned {unfinished}", [], [s.dtype for s in sums], initial=sums)
