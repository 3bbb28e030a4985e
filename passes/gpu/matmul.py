"""Matrix products and convolutions: tiles of both operands stream through shared memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import nonneg, substitute
from ..loops.index import Index, ceil_div, minimum
from ..loops.nodes import Contraction
from .emitter import GpuEmitter
from .epilogue import run_stores
from .matmul_plan import ProductPlanner, Tiling, operands_of, workgroups
from .plans import GpuProductPlan
from .row_groups import tile_of_group
from .shared import Shared
from .tile_order import tile_at
from .tiles import Operand, Placed


def generate_matmul(g: GpuEmitter, planner: ProductPlanner, plan: GpuProductPlan) -> None:
    generate_matmuls(g, [planner], [plan])


def generate_matmuls(g: GpuEmitter, planners: Sequence[ProductPlanner], plans: Sequence[Any]) -> None:
    """Products that share a launch, and one array for their tiles."""
    products = [(each.node, each.tiling(plan)) for each, plan in zip(planners, plans, strict=True)]
    memory = Shared(g, max(tiling.words for _, tiling in products), products[0][1].engine.word)
    for node, tiling in products:
        with summed_tile(g, node, tiling, memory) as (sums, corner):
            run_stores(g, node, tiling.engine, sums, memory, corner)


@contextmanager
def summed_tile(
    g: GpuEmitter, node: Contraction, tiling: Tiling, memory: Shared
) -> Iterator[tuple[list[Value], tuple[Index, ...]]]:
    """In each workgroup: the sums of its tile, and the tile's batch, first row and first column."""
    engine, stages, depth = tiling.engine, tiling.stages, tiling.tiles[0].depth
    batches, down, across = workgroups(node, *engine.shape)
    for size in (node.m.extent, node.n.extent, volume(node.k)):
        g.require_narrow(size)
    with g.workgroups(batches * down * across, engine.threads) as workgroup, ExitStack() as stack:
        batch, row, column = tile_at(g, workgroup, (batches, down, across), engine.shape)
        if node.starts is not None:
            batch, row = stack.enter_context(tile_of_group(g, node, row, engine.rows))
            batches, down = node.batch.extent, ceil_div(node.m.extent, engine.rows)
        batch = g.let("batch", batch, batches)
        firsts = g.let("row", row, down) * engine.rows, g.let("column", column, across) * engine.columns
        operands = [Operand(substitute(o.value, {node.batch: batch}), o.row, o.k) for o in operands_of(node)]
        count = ceil_div(volume(node.k), depth)
        step = g.variable("step", count)

        def placed(number: Index) -> list[Placed]:
            start = g.let("stage", number % stages, stages) * sum(tile.words for tile in tiling.tiles)
            return [
                Placed(tiling.tiles[0], memory, start),
                Placed(tiling.tiles[1], memory, start + tiling.tiles[0].words),
            ]

        def fetch(number: Index) -> list[Callable[[], None]]:
            """Past the end, a branch skips copies; loads to registers repeat the last tile and need none."""
            targets = placed(number)
            first_k = g.let("tile", minimum(number, count - 1), count) * depth
            with g.where(nonneg(count - 1 - number)) if stages > 2 else g.scope():
                finishers = [
                    operand.fetch(g, target, first, first_k)
                    for operand, target, first in zip(operands, targets, firsts, strict=True)
                ]
                while stages > 2 and finishers:
                    finishers.pop()()
            g.commit_copies()
            return finishers

        def fill(number: Index) -> None:
            for finish in fetch(number):
                finish()

        def advance(sums: list[Value]) -> list[Value]:
            g.await_copies(stages - 2)
            g.barrier()
            finishers = fetch(step.index + (stages - 1))
            lhs, rhs = placed(step.index)
            sums = engine.multiply(g, lhs, rhs, sums)
            for finish in finishers:
                finish()
            return sums

        with g.where(nonneg(count - 1)):
            g.each(stages - 1, fill)
        sums = g.fold(step, engine.zeros(g), advance)
        g.await_copies(0)
        yield sums, (batch, *firsts)
