"""The register tile of a matrix product: a few rows by a few vectors of sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index, Var, as_index, ceil_div
from .emitter import CpuEmitter
from .instructions import CpuInstruction
from .intrinsics import as_vector_of, call, opaque
from .machine import Machine
from .packed import row_and_step

_UNROLL = 4
_FULLY_UNROLLED = 8
# Fewer sums than this leave the multipliers waiting for their own results.
_BUSY_SUMS = 8
_LEAST_HALVED = 8


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    instruction: CpuInstruction
    is_halved: bool = False  # Whether its last vector has half the lanes, which some processors do quicker.

    @property
    def lanes(self) -> int:
        return self.instruction.lanes

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def with_rows(self, rows: int) -> "Tile":
        return replace(self, rows=rows)

    @property
    def widths(self) -> list[int]:
        """Of each vector."""
        return [self.lanes] * (self.vectors - 1) + [self.lanes // 2 if self.is_halved else self.lanes]

    def cut_to(self, columns: int) -> "Tile":
        """Without the lanes that a last panel of `columns` would leave empty."""
        is_halved = self.lanes >= _LEAST_HALVED and 0 < columns % self.lanes <= self.lanes // 2
        return replace(self, vectors=-(-columns // self.lanes), is_halved=is_halved)

    def fitted(self, rows: Index) -> "Tile":
        """With the height that wastes least on what is left of `rows`."""
        if rows.static is None or rows.static <= self.rows:
            return self.with_rows(rows.static or self.rows)

        def time(height: int) -> float:
            whole, rest = divmod(rows.example, height)
            return whole * (height + 0.2) + (max(rest, _BUSY_SUMS / self.vectors) if rest else 0)

        heights = [height for height in (self.rows, self.rows - 1) if height * self.vectors > _BUSY_SUMS]
        return self.with_rows(min(heights, key=time, default=self.rows))


def ranked_tiles(machine: Machine, columns: Index, dtype: str, cuts: bool = True) -> list[Tile]:
    """Best first, by the columns alone, so that functions with other row counts share packed weights.

    `cuts` says whether the kernel has a narrower tile for the last panel.
    """
    instruction = machine.instructions_for(dtype)[0]
    tiles = [Tile(rows, vectors, instruction) for rows, vectors in instruction.tiles]
    if columns.static is None:
        return tiles

    def time(rank: int) -> float:
        tile = tiles[rank]
        whole, rest = divmod(columns.example, tile.width)
        vectors = -(-rest // tile.lanes) if cuts or not rest else tile.vectors
        # A second version of the tile is a little slower, and doubles the code.
        last = min(max(vectors, 1.3) + 0.3, tile.vectors) if rest else 0
        return (whole * tile.vectors + last) * tile.lanes * (1.3 if tile.vectors == 1 else 1 + 0.05 * rank)

    return [tiles[rank] for rank in sorted(range(len(tiles)), key=time)]


@dataclass(frozen=True)
class Operand:
    """Element i of a step is at starts[i] + step, where `step` is an index of the depth loops."""

    buffer: Buffer
    starts: Sequence[Index]
    step: Index

    def along(self, e: CpuEmitter, innermost: Var) -> "Operand":
        """For the inside of the other loops, with starts that LLVM cannot take apart.

        It would otherwise give up on so many addresses, compute them at each step, and spill the sums.
        """
        outer, step = row_and_step(self.step, [innermost])
        if not outer.variables:
            return self
        hidden = (opaque(e, convert(e, e.index(start + outer), "i64")) for start in self.starts)
        starts = [e.named(convert(e, start, "index"), 0, -(2**62)) for start in hidden]
        return Operand(self.buffer, starts, step)


def multiply(
    e: CpuEmitter,
    tile: Tile,
    depth: Sequence[Var],
    lhs: Operand,
    rhs: Operand,
    target: Buffer,
    target_starts: Sequence[Index],
    accumulate: bool,
    each_pass: Callable[[Rewriter, int], None] | None = None,
    finish: Callable[[list[Value]], None] | None = None,
) -> None:
    """Writes or adds the tile's sums to `target`. The left starts are of rows; the right, of vectors.

    `each_pass` is told where each pass of the innermost loop begins, and how many steps it has.
    If there is a `finish`, it gets the sums, row by row, and nothing is written.
    """
    places = [start + vector * tile.lanes for start in target_starts for vector in range(tile.vectors)]
    widths = tile.widths * tile.rows
    chains = max(min(_BUSY_SUMS // len(widths), _UNROLL), 1) if e.has_weights_in_cache else 1

    def vector_at(buffer: Buffer, start: Index, width: int) -> Value:
        with e.vector(width) as lane:
            return e.broadcast(e.load(buffer, start + lane), width)

    def steps(lhs: Operand, first: Index, count: int, sums: list[Value]) -> list[Value]:
        if each_pass:
            each_pass(Rewriter({depth[-1]: first}), count)
        for offset in range(count):
            at = Rewriter({depth[-1]: first + offset})
            left_step, right_step = at.index(lhs.step), at.index(rhs.step)
            right = [
                vector_at(rhs.buffer, start + right_step, width)
                for start, width in zip(rhs.starts, tile.widths, strict=True)
            ]
            for row, start in enumerate(lhs.starts):
                left = e.load(lhs.buffer, start + left_step)
                for place, vector in enumerate(right, offset % chains * len(widths) + row * tile.vectors):
                    sums[place] = multiply_add(e, tile.instruction, left, vector, sums[place])
        return sums

    def loops(remaining: Sequence[Var], sums: list[Value]) -> list[Value]:
        if len(remaining) > 1:
            return e.fold(remaining[0], sums, lambda carried: loops(remaining[1:], carried))
        length = depth[-1].extent
        if length.static is not None and length.static <= _FULLY_UNROLLED:
            return steps(lhs, as_index(0), length.static, sums)
        left = lhs.along(e, depth[-1])
        whole, rest = e.variable("pass", length // _UNROLL), e.variable("rest", length % _UNROLL)
        sums = e.fold(whole, sums, partial(steps, left, whole.index * _UNROLL, _UNROLL))
        return e.fold(rest, sums, partial(steps, left, whole.extent * _UNROLL + rest.index, 1))

    with e.scope():
        sums = [
            vector_at(target, place, width) if accumulate else e.constant(0, target.dtype, width)
            for place, width in zip(places, widths, strict=True)
        ]
        sums += [e.constant(0, target.dtype, width) for width in widths] * (chains - 1)
        sums = loops(depth, sums)
        sums = [reduce(partial(operation, e, "add"), sums[n :: len(widths)]) for n in range(len(widths))]
        if finish:
            finish(sums)
            return
        for place, width, total in zip(places, widths, sums, strict=True):
            with e.vector(width) as lane:
                e.store(target, place + lane, total)


def multiply_add(e: CpuEmitter, instruction: CpuInstruction, a: Value, b: Value, total: Value) -> Value:
    if instruction.operand == "bf16":
        pairs = (as_vector_of(e, e.broadcast(each, total.width), "bf16") for each in (a, b))
        return call(
            e,
            instruction.intrinsic.format(bits=32 * (total.width or 1)),
            total.dtype,
            total.width,
            total,
            *pairs,
        )
    if instruction.is_fused:
        return operation(e, "fma", a, b, total)
    return operation(e, "add", operation(e, "mul", a, b), total)


def each_tile(
    e: CpuEmitter, tile: Tile, rows: Index, total: Index, body: Callable[[Tile, Index], None]
) -> None:
    """Runs `body` on each tile of a block of `rows`, with the number of its first row.

    Blocks hold whole tiles, so only the last of all `total` rows can be short. If that is dynamic
    the tile is full anyway, and `body` must keep it in bounds.
    """
    rest = (total % tile.rows).static
    step = e.variable("tile", ceil_div(rows, tile.rows) if rest is None else rows // tile.rows)
    if step.extent != 0:
        with e.nest([step]):
            body(tile, step.index * tile.rows)
    if rest:
        with e.when(e.value(nonneg(rows % tile.rows - 1))):
            body(tile.with_rows(rest), step.extent * tile.rows)
