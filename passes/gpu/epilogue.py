"""Runs a product's stores, one rectangle of the tile at a time.

The sums pass through shared memory, so the code for the stores is emitted once, and threads write
neighbouring elements whichever axis is contiguous.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from typing import Protocol

from ..codegen.writer import Value
from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index
from ..loops.nodes import Product
from .emitter import GpuEmitter
from .lanes import WIDTH, is_multiple
from .row_groups import own_rows
from .shared import Shared
from .tiles import Operand


class Holder(Protocol):
    """Says which sums of a tile each thread has, as an `Engine` does."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def slices(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def block(self) -> tuple[int, int]: ...
    def own_slice(self, thread: Index) -> Index: ...
    def own_rows(self, thread: Index) -> list[Index]: ...
    def own_columns(self, thread: Index) -> list[Index]: ...
    def by_row(self, sums: Sequence[Value]) -> list[Sequence[Value]]: ...
    def spill(self, g: GpuEmitter, memory: Shared, position: Index, pitch: int, held: Value) -> None: ...


def pitch_of(engine: Holder, columns: int) -> int:
    return columns + (8 if engine.width == 2 else 4)


def epilogue_words(engine: Holder, rectangle: tuple[int, int] | None = None) -> int:
    rows, columns = rectangle or engine.block
    return pitch_of(engine, columns) * rows * engine.slices


def _largest_rectangle(engine: Holder, words: int) -> tuple[int, int]:
    heights, widths = (
        [size for size in range(unit, whole + 1, unit) if whole % size == 0]
        for unit, whole in zip(engine.block, (engine.rows, engine.columns), strict=True)
    )
    return max(
        ((rows, columns) for rows in heights for columns in widths),
        key=lambda shape: (epilogue_words(engine, shape) <= words, shape[0] * shape[1], shape[1]),
    )


def run_stores(
    g: GpuEmitter,
    node: Product,
    engine: Holder,
    sums: Sequence[Value],
    memory: Shared,
    corner: Sequence[Index],
) -> None:
    """`corner` is the tile's batch, first row and first column."""
    batch, first_row, first_column = corner
    rows, columns = _largest_rectangle(engine, memory.length)
    pitch, across = pitch_of(engine, columns), engine.columns // columns
    along_n = Operand(node.stores[0].target, node.m, node.n).along_k
    along, in_rectangle = (node.n, columns) if along_n else (node.m, rows)
    width = WIDTH if is_multiple(along.extent, WIDTH) and in_rectangle % WIDTH == 0 else 1
    owns, is_grouped = own_rows(g, node, batch)
    width = 1 if is_grouped and not along_n else width
    runs_in_line, runs = in_rectangle // width, rows * columns // width

    # A rectangle is made of whole blocks, so a sum falls in the same one for every thread.
    held: defaultdict[Index, list[tuple[Index, Value]]] = defaultdict(list)
    for row, vectors in zip(engine.own_rows(g.thread), engine.by_row(sums), strict=True):
        for column, vector in zip(engine.own_columns(g.thread), vectors, strict=True):
            position = (engine.own_slice(g.thread) * rows + row % rows) * pitch + column % columns
            held[row // rows * across + column // columns].append((position, vector))

    def total(position: Index) -> Value:
        if along_n:
            return memory.load(position, width, engine.dtype)
        return g.from_elements([memory.load(position + n * pitch, 1, engine.dtype) for n in range(width)])

    def finish(rectangle: Index, turn: Index) -> None:
        run = turn * g.threads + g.thread
        line, element = run // runs_in_line, run % runs_in_line * width
        row, column = (line, element) if along_n else (element, line)
        m = first_row + rectangle // across * rows + row
        n = first_column + rectangle % across * columns + column
        with g.where(nonneg(runs - 1 - run) & owns(m) & nonneg(node.n.extent - 1 - n)):
            parts = [total((row + part * rows) * pitch + column) for part in range(engine.slices)]
            g.known[node.result] = reduce(partial(g.combine, "add"), parts)
            m = vector_at(g, m, node.m.extent, 1 if along_n else width)
            n = vector_at(g, n, node.n.extent, width if along_n else 1)
            here = Rewriter({node.batch: batch, node.m: m, node.n: n})
            g.store_all([store.rewritten(here) for store in node.stores])

    def pass_on(rectangle: Index) -> None:
        g.barrier()
        for number, vectors in held.items():
            with g.where(nonneg(number - rectangle) & nonneg(rectangle - number)):
                for position, vector in vectors:
                    engine.spill(g, memory, position, pitch, vector)
        g.barrier()
        g.each(-(-runs // g.threads), partial(finish, rectangle))

    g.each(engine.rows // rows * across, pass_on)


def vector_at(g: GpuEmitter, first: Index, extent: Index, width: int) -> Index:
    return g.let("run", first // width, extent // width) * width + g.lane(width)
