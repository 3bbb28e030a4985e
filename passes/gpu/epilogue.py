"""Runs a product's stores. The sums pass through shared memory, so the code for the stores is emitted
once, and threads write neighbouring elements whichever axis is contiguous.
"""

from collections.abc import Sequence
from functools import partial, reduce

from ..codegen.writer import Value
from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index
from ..loops.nodes import Product
from .emitter import GpuEmitter
from .engines import Engine
from .lanes import WIDTH, is_multiple
from .shared import Shared
from .tiles import Operand

_FEWEST_ROWS = 8


def _pitch(engine: Engine) -> int:
    return engine.columns + (8 if engine.width == 2 else 4)


def epilogue_words(engine: Engine, rows: int = _FEWEST_ROWS) -> int:
    """The shared memory that it takes to pass on `rows` at a time."""
    return _pitch(engine) * rows * engine.slices


def run_stores(
    g: GpuEmitter,
    node: Product,
    engine: Engine,
    sums: Sequence[Value],
    memory: Shared,
    corner: Sequence[Index],
) -> None:
    """`corner` is the tile's batch, first row and first column."""
    batch, first_row, first_column = corner
    rows, pitch = engine.rows, _pitch(engine)
    while epilogue_words(engine, rows) > memory.length:
        rows //= 2
    along_n = Operand(node.stores[0].target, node.m, node.n).along_k
    width = WIDTH if is_multiple((node.n if along_n else node.m).extent, WIDTH) else 1
    runs_in_line, runs = (engine.columns if along_n else rows) // width, rows * engine.columns // width

    def total(position: Index) -> Value:
        if along_n:
            return memory.load(position, width, engine.dtype)
        return g.from_elements([memory.load(position + n * pitch, 1, engine.dtype) for n in range(width)])

    def finish(band: Index, turn: Index) -> None:
        run = turn * g.threads + g.thread
        line, element = run // runs_in_line, run % runs_in_line * width
        row, column = (line, element) if along_n else (element, line)
        m, n = first_row + band * rows + row, first_column + column
        with g.where(nonneg(runs - 1 - run) & nonneg(node.m.extent - 1 - m) & nonneg(node.n.extent - 1 - n)):
            parts = [total((row + part * rows) * pitch + column) for part in range(engine.slices)]
            g.known[node.result] = reduce(partial(g.combine, "add"), parts)
            if along_n:
                m, n = g.let("m", m, node.m.extent), _vector(g, n, node.n.extent, width)
            else:
                m, n = _vector(g, m, node.m.extent, width), g.let("n", n, node.n.extent)
            here = Rewriter({node.batch: batch, node.m: m, node.n: n})
            g.store_all([store.rewritten(here) for store in node.stores])

    def pass_on(band: Index) -> None:
        g.barrier()
        for row, vectors in zip(engine.own_rows(g.thread), engine.by_row(sums), strict=True):
            with g.where(nonneg(row // rows - band) & nonneg(band - row // rows)):
                start = (engine.own_slice(g.thread) * rows + row % rows) * pitch
                for column, vector in zip(engine.own_columns(g.thread), vectors, strict=True):
                    memory.store(start + column, vector)
        g.barrier()
        g.each(-(-runs // g.threads), partial(finish, band))

    g.each(engine.rows // rows, pass_on)


def _vector(g: GpuEmitter, first: Index, extent: Index, width: int) -> Index:
    return g.let("run", first // width, extent // width) * width + g.lane(width)
