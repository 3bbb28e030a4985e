"""The kernel of a convolution whose patches are read by windows in shared memory."""

from collections.abc import Callable

from ..loops.expr import Rewriter, nonneg
from ..loops.index import Index, as_index, ceil_div, unflatten
from .emitter import GpuEmitter
from .epilogue import epilogue_words, pitch_of, vector_at
from .lanes import WIDTH, is_multiple
from .matmul import summed_tile
from .patches_plan import PatchPlanner
from .plans import GpuProductPlan
from .shared import Shared
from .windows import Windowed


def generate_patches(g: GpuEmitter, planner: PatchPlanner, plan: GpuProductPlan) -> None:
    node, tiling = planner.node, planner.tiling(plan)
    assert isinstance(node, Windowed)
    engine, (down, across) = tiling.engine, node.axes
    memory = Shared(g, max(tiling.words, epilogue_words(engine, engine.shape)), engine.word)
    pitch, width = pitch_of(engine, engine.columns), WIDTH if is_multiple(node.n.extent, WIDTH) else 1
    runs = engine.columns // width

    with summed_tile(g, node, tiling, memory) as (sums, (batch, _, first_column)):
        image, top, left = unflatten(batch, [node.image.extent, down.patches, across.patches])

        def for_each(count: Index, body: Callable[[Index, Index, Index], None]) -> None:
            """Gives `body` a number below `count`, a column of the tile, and the vector of channels there."""

            def turn(number: Index) -> None:
                run = number * g.threads + g.thread
                line, column = run // runs, run % runs * width
                with g.where(nonneg(count - 1 - line) & nonneg(node.n.extent - 1 - first_column - column)):
                    channels = vector_at(g, first_column + column, node.n.extent, width)
                    body(g.let("line", line, count), column, channels)

            g.barrier()
            g.each(ceil_div(count * runs, g.threads), turn)

        def finish_element(m: Index, column: Index, n: Index) -> None:
            g.known[node.result] = memory.load(m * pitch + column, width, engine.dtype)
            value = g.value(Rewriter({node.batch: batch, node.m: m, node.n: n})(node.value))
            memory.store(m * pitch + column, g.broadcast(value, width if width > 1 else None))

        def finish_window(number: Index, column: Index, n: Index) -> None:
            y, x = number // across.windows, number % across.windows
            places = {down.place: top * down.windows + y, across.place: left * across.windows + x}
            inside = [nonneg(place.extent - 1 - at) for place, at in places.items()]
            with g.where(inside[0] & inside[1]):
                corner = y * down.stride * across.length + x * across.stride
                for tap, offset in enumerate(node.taps):
                    g.known[node.tap(tap)] = memory.load(
                        (corner + offset) * pitch + column, width, engine.dtype
                    )
                named = {place: g.let("place", at, place.extent) for place, at in places.items()}
                here = Rewriter({node.image: image, node.n: n} | named)
                g.store_all([store.rewritten(here) for store in node.stores])

        g.barrier()
        for row, vectors in zip(engine.own_rows(g.thread), engine.by_row(sums), strict=True):
            for column, vector in zip(engine.own_columns(g.thread), vectors, strict=True):
                engine.spill(g, memory, row * pitch + column, pitch, vector)
        for_each(node.m.extent, finish_element)
        for_each(as_index(down.windows * across.windows), finish_window)
