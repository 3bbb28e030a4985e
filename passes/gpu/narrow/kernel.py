"""A quantised product: activations pass through shared memory, and weights are loaded a tile ahead."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ...codegen.writer import Value
from ...loops.expr import Rewriter, nonneg
from ...loops.index import ZERO, Index, ceil_div, unflatten
from ...loops.quantised import QuantisedProduct
from ..emitter import GpuEmitter
from ..epilogue import run_stores
from ..lanes import WIDTH
from ..shared import Shared
from .engines import ByteEngine, Stage
from .operands import Operands, group_count, widening
from .plan import GpuQuantisedPlan, QuantisedPlanner


def generate_quantised(g: GpuEmitter, planner: QuantisedPlanner, plan: GpuQuantisedPlan) -> None:
    generate_all_quantised(g, [planner], [plan])


def generate_all_quantised(g: GpuEmitter, planners: Sequence[QuantisedPlanner], plans: Sequence[Any]) -> None:
    """Products that share a launch, and one array for their tiles."""
    products = list(zip(planners, plans, strict=True))
    memory = Shared(g, max(planner.words(plan) for planner, plan in products), "i32")
    for planner, plan in products:
        node, engine = planner.node, planner.engine(plan)
        # Rows run fastest, so that workgroups which read the same weights run together.
        counts = [
            node.batch.extent,
            ceil_div(node.n.extent, plan.columns),
            ceil_div(node.m.extent, plan.rows),
        ]
        g.require_narrow(node.m.extent)
        with g.workgroups(counts[0] * counts[1] * counts[2], engine.threads) as workgroup:
            digits = zip(unflatten(workgroup, counts), counts, strict=True)
            batch, column, row = (g.let("tile", digit, count) for digit, count in digits)
            corner = batch, row * plan.rows, column * plan.columns
            sums = _summed(g, node, engine, memory, corner)
            scaled = node.result * (1 / widening(node.bits)) if node.bits != 8 else node.result
            finished = Rewriter(exprs={node.result: scaled if node.has_group_scales else scaled * node.scale})
            stores = [store.rewritten(finished) for store in node.stores]
            run_stores(g, replace(node, stores=stores), engine, sums, memory, corner)


def _summed(
    g: GpuEmitter, node: QuantisedProduct, engine: ByteEngine, memory: Shared, corner: Sequence[Index]
) -> list[Value]:
    operands, tiles = Operands(g, node, corner[0]), ceil_div(group_count(node), engine.groups)
    shares, order = engine.rows * engine.groups, engine.word_order(node.bits)

    def stage_of(tile: Index) -> Stage:
        return Stage(memory, g.let("stage", tile % 2, 2) * engine.stage_words, engine.rows, engine.groups)

    def fetch(tile: Index) -> Callable[[], list[Value]]:
        """Starts to load a tile. What it returns finishes the job, and gives what stays in registers."""
        stage, first = stage_of(tile), tile * engine.groups
        weights = engine.fetch(g, operands, corner[2], first)

        def load(share: Index) -> list[Value]:
            return operands.activations(corner[1] + share // engine.groups, first + share % engine.groups)

        def put(share: Index, loaded: list[Value]) -> None:
            place, words = (share // engine.groups, share % engine.groups), [*map(g.elements, loaded[:2])]
            for start in (0, WIDTH):
                chosen = [words[n // WIDTH][n % WIDTH] for n in order[start : start + WIDTH]]
                memory.store(stage.position(*place) + start, g.from_elements(chosen))
            memory.store(stage.scale_position(*place), loaded[2])

        whole_turns = [g.thread + start for start in range(0, shares - g.threads + 1, g.threads)]
        waiting = [(share, load(share)) for share in whole_turns]
        if rest := shares % g.threads:
            has_share, last = nonneg(rest - 1 - g.thread), g.thread % rest + (shares - rest)
            idle = [*[g.constant(0, "i32", WIDTH)] * 2, g.constant(0, "f32")]
            loaded = g.branch(g.value(has_share), lambda: load(last), lambda: idle)

        def finish() -> list[Value]:
            for each in waiting:
                put(*each)
            if rest:
                with g.where(has_share):
                    put(last, loaded)
            return engine.place(g, operands, stage, weights)

        return finish

    zeros, tile = engine.zeros(g), g.variable("tile", tiles - 1)

    def advance(state: list[Value]) -> list[Value]:
        g.barrier()
        finish = fetch(tile.index + 1)
        sums = engine.multiply(g, operands, stage_of(tile.index), state[len(zeros) :], state[: len(zeros)])
        return [*sums, *finish()]

    state = g.fold(tile, [*zeros, *fetch(ZERO)()], advance)
    g.barrier()
    return engine.multiply(g, operands, stage_of(tiles - 1), state[len(zeros) :], state[: len(zeros)])
