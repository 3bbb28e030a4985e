"""Matrix products and convolutions: tiles of both operands stream through shared memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.domain import extents_of, volume
from ..loops.expr import Rewriter, nonneg, substitute
from ..loops.index import Index, Var, ceil_div, minimum, unflatten
from ..loops.nodes import Contraction
from .device import Device, Refusal
from .emitter import GpuEmitter
from .engines import Engine, FmaEngine, MmaEngine
from .epilogue import epilogue_words, run_stores
from .precision import multiplied_as
from .shared import Shared
from .tiles import Operand, Placed, Tile

# More than this for a workgroup would leave no room for a second one on its processor.
_USEFUL_BYTES = 100 << 10


@dataclass(frozen=True)
class Plan:
    engine: Engine
    tiles: tuple[Tile, Tile]
    stages: int  # Of each tile in shared memory: one being multiplied, and the rest on their way.
    speed: float  # Roughly the share of a processor's peak that this shape of tile can reach.

    @property
    def words(self) -> int:
        return max(self.stages * sum(tile.words for tile in self.tiles), epilogue_words(self.engine))

    def workgroups(self, node: Contraction) -> tuple[Index, Index, Index]:
        return (
            node.batch.extent,
            ceil_div(node.m.extent, self.engine.rows),
            ceil_div(node.n.extent, self.engine.columns),
        )


def operands_of(node: Contraction) -> tuple[Operand, Operand]:
    """Over one k, however many the node has."""
    k = Var("k", volume(node.k))
    flat = Rewriter(dict(zip(node.k, unflatten(k.index, extents_of(node.k)), strict=True)))
    return Operand(flat(node.lhs), node.m, k), Operand(flat(node.rhs), node.n, k)


def _shapes(kind: str, are_copied: bool) -> Iterator[tuple[Engine, int, float]]:
    """Engines, each with its depth in words and its speed."""
    if kind in ("f32", "f64"):
        if kind == "f32":
            yield FmaEngine(128, 128, kind, 16, 16), 8, 1.0
            yield FmaEngine(128, 64, kind, 16, 8), 8, 0.9
            yield FmaEngine(64, 64, kind, 8, 8, 2), 16, 0.8
        yield FmaEngine(64, 64, kind, 16, 16), 16 if kind == "f32" else 4, 0.55
        yield FmaEngine(32, 32, kind, 8, 8, 4), 32, 0.45
        yield FmaEngine(32, 32, kind, 8, 8, 2), 8, 0.35
        yield FmaEngine(8, 32, kind, 2, 8, 8), 32, 0.2
        return
    # Operands that pass through registers leave too few for 128 sums a thread.
    yield MmaEngine(128, 128, kind, 2, 2 if are_copied else 4), 16, 1.0
    yield MmaEngine(128, 64, kind, 2 if are_copied else 4, 2), 16, 0.8
    yield MmaEngine(64, 64, kind, 2, 2), 32 if are_copied else 16, 0.6
    yield MmaEngine(32, 32, kind, 2, 2), 32, 0.3
    yield MmaEngine(16, 64, kind, 1, 4), 32, 0.25


def _tall_shapes(kind: str) -> Iterator[tuple[Engine, int, float]]:
    if kind == "f32":
        yield FmaEngine(192, 64, kind, 16, 16), 8, 0.85
        yield FmaEngine(256, 32, kind, 32, 8), 8, 0.75
        yield FmaEngine(128, 32, kind, 16, 8), 8, 0.7
        yield FmaEngine(64, 32, kind, 16, 8), 16, 0.5
    elif kind != "f64":
        yield MmaEngine(128, 32, kind, 4, 1), 16, 0.55


def room_for(node: Contraction, device: Device) -> int:
    """In words of shared memory."""
    return min(device.shared_bytes, _USEFUL_BYTES) // dtypes.SIZES[node.dtype]


def plans_for(node: Contraction, device: Device, tf32: bool, are_tall: bool = False) -> list[Plan]:
    """`are_tall` adds tiles of many rows and few columns."""
    operands = operands_of(node)
    kind = multiplied_as([operand.value for operand in operands], device, tf32)
    stored = "f32" if kind == "tf32" else kind
    are_copied = device.async_copy and all(operand.is_plain(stored) for operand in operands)
    plans = []
    for engine, words, speed in [*_shapes(kind, are_copied), *(_tall_shapes(kind) if are_tall else ())]:
        depth = words * (2 if dtypes.is_half(kind) else 1)
        lhs = engine.tile(engine.rows, depth, operands[0].along_k)
        rhs = engine.tile(engine.columns, depth, operands[1].along_k)
        deep = are_copied and all(
            o.is_copied(tile, device) for o, tile in zip(operands, (lhs, rhs), strict=True)
        )
        options = [Plan(engine, (lhs, rhs), stages, speed) for stages in ((4, 3, 2) if deep else (2,))]
        plans += [plan for plan in options if plan.words <= room_for(node, device)][:1]
    if not plans:
        raise Refusal("no tile fits in the target's shared memory")
    return plans


def time_of(plan: Plan, node: Contraction, processors: int) -> float:
    count = math.prod(size.example for size in plan.workgroups(node))
    depth = plan.tiles[0].depth
    work = plan.engine.rows * plan.engine.columns * math.ceil(volume(node.k).example / depth) * depth
    return math.ceil(count / processors) * work / plan.speed


def choose_plans(nodes: Sequence[Contraction], device: Device, tf32: bool) -> list[Plan]:
    """For products that share a launch, and so the device and one size of workgroup."""
    processors = max(device.processors // len(nodes), 1)
    by_threads: defaultdict[int, list[tuple[float, Plan]]] = defaultdict(list)
    for node in nodes:
        timed = [(time_of(plan, node, processors), plan) for plan in plans_for(node, device, tf32)]
        # The last to be entered under a number of threads is the fastest.
        best = {plan.engine.threads: (time, plan) for time, plan in sorted(timed, key=lambda pair: -pair[0])}
        for threads, pair in best.items():
            by_threads[threads].append(pair)
    complete = [pairs for pairs in by_threads.values() if len(pairs) == len(nodes)]
    return [plan for _, plan in min(complete, key=lambda pairs: sum(time for time, _ in pairs))]


def generate_matmuls(g: GpuEmitter, nodes: Sequence[Contraction], tf32: bool) -> Engine:
    plans = choose_plans(nodes, g.device, tf32)
    memory = Shared(g, max(plan.words for plan in plans), plans[0].engine.word)
    for node, plan in zip(nodes, plans, strict=True):
        with summed_tile(g, node, plan, memory) as (sums, corner):
            run_stores(g, node, plan.engine, sums, memory, corner)
    return plans[0].engine


@contextmanager
def summed_tile(
    g: GpuEmitter, node: Contraction, plan: Plan, memory: Shared
) -> Iterator[tuple[list[Value], tuple[Index, ...]]]:
    """In each workgroup: the sums of its tile, and the tile's batch, first row and first column."""
    engine, stages, depth = plan.engine, plan.stages, plan.tiles[0].depth
    batches, down, across = plan.workgroups(node)
    for size in (node.m.extent, node.n.extent, volume(node.k)):
        g.require_narrow(size)
    with g.workgroups(batches * down * across, engine.threads) as workgroup:
        # The shorter axis runs fastest, so the larger operand passes through the cache once.
        if down.example < across.example:
            batch, column, row = unflatten(workgroup, [batches, across, down])
        else:
            batch, row, column = unflatten(workgroup, [batches, down, across])
        batch = g.let("batch", batch, batches)
        firsts = g.let("row", row, down) * engine.rows, g.let("column", column, across) * engine.columns
        operands = [Operand(substitute(o.value, {node.batch: batch}), o.row, o.k) for o in operands_of(node)]
        count = ceil_div(volume(node.k), depth)
        step = g.variable("step", count)

        def placed(number: Index) -> list[Placed]:
            start = g.let("stage", number % stages, stages) * sum(tile.words for tile in plan.tiles)
            return [
                Placed(plan.tiles[0], memory, start),
                Placed(plan.tiles[1], memory, start + plan.tiles[0].words),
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
