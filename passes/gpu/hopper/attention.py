"""Attention on wgmma. A producer copies the tiles by TMA, and each consumer takes 64 of the rows.

The tensor cores work through a softmax in two ways. A consumer multiplies the last tile's weights by their
values while it weighs this tile's scores; and consumers start their products in turn.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...codegen.writer import Value
from ...loops.expr import nonneg
from ...loops.index import ZERO, Index, Var, ceil_div, maximum, minimum
from .. import attention as older
from ..cuda import CudaEmitter
from ..emitter import GpuEmitter
from ..key_range import KeyRange, key_range
from ..online_softmax import Holding, OnlineSoftmax, unless_steady
from .attention_plan import HopperAttentionPlanner, WarpgroupAttention, WgmmaAttentionPlan, bytes_of
from .epilogue import BYTES_PER_WARP, Epilogue
from .mbarriers import Ring
from .tiles import Arena, PlacedTile, laid_out
from .tma import TensorMap, memory_for_maps, write_maps
from .warps import WARPGROUP, own_warp, specialise
from .wgmma import ROWS, as_left_operand, await_products, start_product

# Only a turn's lowest bits matter, so one may wrap.
_TURNS = 2**30


def generate_attention(g: GpuEmitter, planner: Any, plan: Any) -> None:
    if not isinstance(plan, WgmmaAttentionPlan):
        is_hopper = isinstance(planner, HopperAttentionPlanner)
        older.generate_attention(g, planner.older if is_hopper else planner, plan)
        return
    assert isinstance(g, CudaEmitter)
    tiling = planner.tiling(plan)
    node, arena = tiling.node, Arena(g, tiling.tile_bytes)
    for size in (node.m.extent, node.key.extent, node.batch.extent * tiling.blocks):
        g.require_narrow(size)
    with g.workgroups(tiling.workgroups, tiling.threads) as workgroup:
        _Workgroup(g, tiling, arena, workgroup).run()


@dataclass(frozen=True)
class _Stream:
    """Operands whose tiles arrive together."""

    ring: Ring
    maps: Sequence[TensorMap]

    def _placed(self, turn: Index) -> list[PlacedTile]:
        return list(laid_out(tuple(each.source.tile for each in self.maps), self.ring.address(turn)))

    def fetch(self, turn: Index, corner: Mapping[Var, Index]) -> None:
        mbarrier = self.ring.acquire(turn, sum(each.source.nbytes for each in self.maps))
        for each, target in zip(self.maps, self._placed(turn), strict=True):
            each.load(target, corner, mbarrier)

    def arrived(self, turn: Index) -> list[PlacedTile]:
        self.ring.wait(turn)
        return self._placed(turn)


@dataclass(frozen=True)
class _Block:
    """Rows of one batch, which visit at least one tile. Its turns start where the last block's ended."""

    batch: Index
    first_row: Index
    keys: KeyRange
    query_turn: Index
    first_turn: Index


class _Workgroup:
    def __init__(self, g: CudaEmitter, tiling: WarpgroupAttention, arena: Arena, number: Index) -> None:
        self.g, self.tiling, self.node, self.plan, self.number = g, tiling, tiling.node, tiling.plan, number
        self.warp, sources = own_warp(g), tiling.sources
        memory = memory_for_maps(ZERO + self.plan.workgroups * len(sources))
        self.maps = write_maps(g, arena, self.warp, sources, memory, number * len(sources))
        *pairs, values = self.maps[: len(tiling.operands)]

        def stream(maps: Sequence[TensorMap], stages: int) -> _Stream:
            size = bytes_of([each.source for each in maps])
            return _Stream(Ring(g, arena, stages, size, 4 * tiling.consumers), maps)

        self.queries, self.keys = stream(pairs[::2], 1), stream(pairs[1::2], self.plan.stages)
        self.values, self.staging = stream([values], self.plan.stages), arena.take(tiling.staging_bytes)

    def run(self) -> None:
        self.g.barrier()
        specialise(self.g, self.warp, self._produce, lambda warp: _Consumer(self, warp).run())

    def each_block(self, body: Callable[[_Block], None], is_alone: bool) -> None:
        g, node, plan, tiling = self.g, self.node, self.plan, self.tiling
        units = node.batch.extent * tiling.units
        lap, half = g.variable("lap", ceil_div(units, plan.workgroups)), g.variable("half", 1 + plan.paired)

        def take_block(batch: Index, place: Index, turns: list[Value]) -> list[Value]:
            # From the end, where a causal mask leaves the most keys, and then its partner from the start.
            last = tiling.blocks - 1 - place
            first_row = g.let("block", last + half.index * (place - last), tiling.blocks) * plan.queries
            keys = key_range(g, node, (batch, first_row), (plan.queries, plan.keys), is_alone)
            first = g.let("tile", minimum(keys.first, keys.count - 1), keys.count)
            end = (
                keys.end
                if keys.end == keys.count
                else g.let("tile", maximum(keys.end, first + 1), keys.count + 1)
            )
            query_turn, turn = (g.named("turn", each, _TURNS) for each in turns)
            body(_Block(batch, first_row, replace(keys, first=first, end=end), query_turn, turn))
            return [g.index(query_turn + 1), g.index(turn + end - first)]

        def take_unit(turns: list[Value]) -> list[Value]:
            unit = g.let("unit", self.number + lap.index * plan.workgroups, units)
            batch = g.let("batch", unit // tiling.units, node.batch.extent)
            place = g.let("place", unit % tiling.units, tiling.units)
            halves = minimum(tiling.blocks - 2 * place, 2) if plan.paired else 1
            return g.fold(half, turns, lambda inner: take_block(batch, place, inner), stop=halves)

        laps = g.let("laps", ceil_div(units - self.number, plan.workgroups), lap.extent + 1)
        g.fold(lap, [g.constant(0, "i32")] * 2, take_unit, stop=laps)

    def turn(self, block: _Block, tile: Index) -> Index:
        return self.g.let("turn", block.first_turn + tile - block.keys.first, _TURNS)

    def _produce(self) -> None:
        g, node = self.g, self.node
        for each in self.maps[: len(self.tiling.operands)]:
            each.acquire()

        def fetch_block(block: _Block) -> None:
            start = dict.fromkeys((node.n, *(dot.depth for dot in node.dots)), ZERO) | {
                node.batch: block.batch
            }
            tile = g.variable("tile", block.keys.count)

            def fetch(stream: _Stream, tile: Index) -> None:
                stream.fetch(self.turn(block, tile), start | {node.key: tile * self.plan.keys})

            def advance(_: list[Value]) -> list[Value]:
                fetch(self.keys, tile.index)
                fetch(self.values, tile.index - 1)
                return []

            # In the order in which the consumers free their places.
            fetch(self.keys, block.keys.first)
            self.queries.fetch(block.query_turn, start | {node.m: block.first_row})
            g.fold(tile, [], advance, block.keys.first + 1, block.keys.end)
            fetch(self.values, block.keys.end - 1)

        self.each_block(fetch_block, is_alone=True)


class _Consumer:
    def __init__(self, shared: _Workgroup, warp: Index) -> None:
        g, tiling = shared.g, shared.tiling
        self._g, self._shared, self._tiling, self._warp, self._number = g, shared, tiling, warp, warp // 4
        lane, target = g.thread % 32, next(iter(shared.maps[len(tiling.operands) :]), None)
        rows = [warp * 16 + lane // 4 + half for half in (0, 8)]
        self._holding = Holding(rows, [lane % 4 * 2 + first for first in range(0, tiling.plan.keys, 8)], 2, 4)
        self._epilogue = Epilogue(
            g, tiling.of_results, *tiling.sides, shared.staging + warp * BYTES_PER_WARP, target
        )

    def run(self) -> None:
        g = self._g
        with g.where(nonneg(self._number - (self._tiling.consumers - 1))):
            self._pass_turn()
        self._shared.each_block(self._attend, is_alone=False)
        with g.where(nonneg(-self._number)):
            self._await_turn()
        self._epilogue.finish()

    def _await_turn(self) -> None:
        self._g.ptx(f"bar.sync $0, {2 * WARPGROUP}", [self._g.index(self._number + 1)])

    def _pass_turn(self) -> None:
        following = (self._number + 1) % self._tiling.consumers
        self._g.ptx(f"bar.arrive $0, {2 * WARPGROUP}", [self._g.index(following + 1)])

    def _attend(self, block: _Block) -> None:
        g, shared, node, keys = self._g, self._shared, self._tiling.node, block.keys
        softmax = OnlineSoftmax(g, node, keys, (block.batch, block.first_row), self._holding, is_rounded=True)
        state, tile = softmax.start(), g.variable("tile", keys.count)
        queries, dtype = shared.queries.arrived(block.query_turn), self._tiling.values[0].tile.dtype

        def start_dots(tiles: Sequence[PlacedTile]) -> list[Value]:
            pairs = zip(queries, tiles, strict=True)
            return [each for pair in pairs for each in start_product(g, *pair, None, [self._number * ROWS])]

        def weigh(tile: Index, dots: list[Value], state: list[Value]) -> tuple[list[Value], Any, list[Value]]:
            shared.keys.ring.release(shared.turn(block, tile))
            each = len(dots) // len(queries)
            by_row = [self._by_row(dots[first : first + each]) for first in range(0, len(dots), each)]
            weights, fades, state = softmax.advance(tile, by_row, state)
            return self._flat(weights), fades, state

        def start_sums(tile: Index, words: list[Value], sums: list[Value]) -> list[Value]:
            return start_product(g, words, shared.values.arrived(shared.turn(block, tile))[0], sums)

        def await_sums(tile: Index, words: list[Value], sums: list[Value]) -> list[Value]:
            # Naming the words keeps their registers from other uses while the product reads them.
            sums = await_products(g, 0, [*sums, *words])[: len(sums)]
            shared.values.ring.release(shared.turn(block, tile))
            return sums

        def parts(carried: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
            end = len(state) + keys.keys // 4
            return carried[: len(state)], carried[len(state) : end], carried[end:]

        def advance(carried: list[Value]) -> list[Value]:
            state, words, sums = parts(carried)
            tiles = shared.keys.arrived(shared.turn(block, tile.index))
            self._await_turn()
            dots, sums = start_dots(tiles), start_sums(tile.index - 1, words, sums)
            self._pass_turn()
            weights, fades, state = weigh(tile.index, await_products(g, 1, dots), state)
            sums = await_sums(tile.index - 1, words, sums)
            sums = unless_steady(g, sums, fades, partial(self._scaled, sums, fades))
            return [*state, *as_left_operand(g, weights, dtype), *sums]

        dots = start_dots(shared.keys.arrived(shared.turn(block, keys.first)))
        weights, _, state = weigh(keys.first, await_products(g, 0, dots), state)
        zeros = [g.constant(0, "f32")] * (self._tiling.sides[1].length // 2)
        carried = [*state, *as_left_operand(g, weights, dtype), *zeros]
        state, words, sums = parts(g.fold(tile, carried, advance, keys.first + 1, keys.end))
        shared.queries.ring.release(block.query_turn)
        sums = start_sums(keys.end - 1, words, sums)
        scales = softmax.finish(state)
        sums = self._scaled(await_sums(keys.end - 1, words, sums), scales)
        corner = {node.batch: block.batch, node.m: block.first_row, node.n: ZERO}
        self._epilogue.run(sums, corner, self._warp * 16)

    def _by_row(self, sums: Sequence[Value]) -> list[Value]:
        """Pairs of neighbours: all those of the upper row, and then those of the lower."""
        return [self._g.from_elements(sums[n : n + 2]) for row in (0, 2) for n in range(row, len(sums), 4)]

    def _flat(self, pairs: Sequence[Value]) -> list[Value]:
        blocks = zip(pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :], strict=True)
        return [each for block in blocks for pair in block for each in self._g.elements(pair)]

    def _scaled(self, sums: list[Value], factors: Sequence[Value] | None) -> list[Value]:
        if factors is None:
            return sums
        return [self._g.combine("mul", each, factors[n // 2 % 2]) for n, each in enumerate(sums)]
