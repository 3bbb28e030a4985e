"""Attention that never stores its scores: each tile of keys updates a running maximum, total and result.

A tile's values arrive while its keys are multiplied, and the next tile's keys while its values are.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ..codegen.writer import Value
from ..loops.expr import nonneg, substitute
from ..loops.index import ZERO, Index, as_index, ceil_div, minimum, unflatten
from ..loops.nodes import Attention
from .attention_plan import AttentionPlanner, AttentionTiling, attention_operands
from .emitter import GpuEmitter
from .engines import MmaEngine
from .epilogue import run_stores
from .key_range import has_rising_work, key_range
from .online_softmax import Holding, OnlineSoftmax, scaled_rows, unless_steady
from .plans import GpuAttentionPlan
from .shared import Shared
from .tiles import Operand, Placed

# The most elements that wait in a thread's registers, while it multiplies, for their place in a tile.
_MOST_WAITING = 32
# With more sums and weights than this in a thread's registers, a branch round the fading makes ptxas spill.
_MOST_HELD_OVER_A_BRANCH = 176

_Fetch = tuple[Operand, Placed]


class Workgroup:
    def __init__(
        self, g: GpuEmitter, node: Attention, tiling: AttentionTiling, corner: tuple[Index, Index, Index]
    ) -> None:
        self._g, self._node, self._tiling, self._corner = g, node, tiling, corner
        self._memory = Shared(g, tiling.words, tiling.scores.word)
        starts = [sum(tile.words for tile in tiling.tiles[:n]) for n in range(len(tiling.tiles))]
        tiles = [Placed(t, self._memory, as_index(at)) for t, at in zip(tiling.tiles, starts, strict=True)]
        operands = [
            replace(o, value=substitute(o.value, {node.batch: corner[0]})) for o in attention_operands(node)
        ]
        *pairs, self._values = zip(operands, tiles, strict=False)
        self._tiles = tiles
        self._queries, self._keys, self._weights = pairs[::2], pairs[1::2], tiles[-1]
        self._is_whole = all(ceil_div(o.k.extent, target.tile.depth) == 1 for o, target in self._keys)

        engine = tiling.scores
        self._range = key_range(g, node, corner[:2], engine.shape)
        self._softmax = OnlineSoftmax(
            g, node, self._range, corner[:2], self._holding(), engine.instruction.engine != "fma"
        )

    def _holding(self) -> Holding:
        engine, thread = self._tiling.scores, self._g.thread
        return Holding(engine.own_rows(thread), engine.own_columns(thread), engine.width, self._tiling.team)

    def _held(self, dots: list[Value]) -> list[Value]:
        """An engine's sums, as `_holding` has them."""
        return dots

    def _put_weights(self, weights: list[Value]) -> None:
        holding = self._holding()
        for place, vector in zip(product(holding.rows, holding.columns), weights, strict=True):
            self._weights.put(self._g, *place, vector, along_k=True)

    def _scaled(self, sums: Sequence[Value], factors: Sequence[Value] | None) -> list[Value]:
        return scaled_rows(self._g, sums, factors)

    def run(self) -> None:
        g, node, keys, results = self._g, self._node, self._range, self._tiling.results
        if self._is_whole:
            with g.where(nonneg(keys.end - 1 - keys.first)):
                self._fetch(self._queries, self._corner[1], ZERO)()
                self._fetch(self._keys, g.let("tile", keys.first, keys.count) * keys.keys, ZERO)()
        tile, start = g.variable("tile", keys.count), self._softmax.start()
        state = g.fold(
            tile,
            start + results.zeros(g),
            lambda state: self._advance(tile.index, state[: len(start)], state[len(start) :]),
            keys.first,
            keys.end,
        )
        scales = self._softmax.finish(state[: len(start)], is_storing=nonneg(-self._corner[2]))
        if node.result_stores:
            sums = self._scaled(state[len(start) :], scales)
            run_stores(g, replace(node, stores=node.result_stores), results, sums, self._memory, self._corner)

    def _fetch(self, fetches: Sequence[_Fetch], first_row: Index, first_k: Index) -> Callable[[], None]:
        """Starts to fill tiles, and returns what finishes the job."""
        g, finishers, waiting = self._g, [], 0
        for operand, target in fetches:
            finishers.append(operand.fetch(g, target, first_row, first_k))
            if not operand.is_copied(target.tile, g.device):
                waiting += target.tile.rows * target.tile.depth // g.threads
            if waiting > _MOST_WAITING:
                finishers.pop()()
        g.commit_copies()

        def finish() -> None:
            for each in finishers:
                each()

        return finish

    def _arrive(self) -> None:
        self._g.await_copies(0)
        self._g.barrier()

    def _fetch_next_keys(self, tile: Index) -> Callable[[], None]:
        """Past the end, a branch skips copies; loads to registers repeat the last tile and need none."""
        g, keys = self._g, self._range
        if self._is_whole and keys.count != 1:
            if not all(operand.is_copied(target.tile, g.device) for operand, target in self._keys):
                following = g.let("tile", minimum(tile + 1, keys.end - 1), keys.count)
                return self._fetch(self._keys, following * keys.keys, ZERO)
            with g.where(nonneg(keys.end - 2 - tile)):
                self._fetch(self._keys, g.let("tile", tile + 1, keys.count) * keys.keys, ZERO)()
        return lambda: None

    def _dots_in_pieces(self, queries: _Fetch, keys: _Fetch, first_key: Index) -> list[Value]:
        g, engine, depth = self._g, self._tiling.scores, keys[1].tile.depth
        piece = g.variable("piece", ceil_div(keys[0].k.extent, depth))

        def body(sums: list[Value]) -> list[Value]:
            g.barrier()
            self._fetch([queries], self._corner[1], piece.index * depth)()
            self._fetch([keys], first_key, piece.index * depth)()
            self._arrive()
            return engine.multiply(g, queries[1], keys[1], sums)

        return g.fold(piece, engine.zeros(g), body)

    def _advance(self, tile: Index, state: list[Value], sums: list[Value]) -> list[Value]:
        g, scores, results = self._g, self._tiling.scores, self._tiling.results
        first_key, pairs = tile * scores.columns, list(zip(self._queries, self._keys, strict=True))
        self._arrive()
        finish_values = self._fetch([self._values], self._corner[2], first_key)
        if self._is_whole:
            dots = [scores.multiply(g, queries[1], keys[1], scores.zeros(g)) for queries, keys in pairs]
            finish_values()
        else:
            finish_values()
            dots = [self._dots_in_pieces(*pair, first_key) for pair in pairs]
        if isinstance(results, MmaEngine):
            self._arrive()
            finish_keys = self._fetch_next_keys(tile)
            weights, fades, state = self._softmax.advance(tile, dots, state)
            faded = partial(self._scaled, sums, fades)
            has_room = (len(sums) + len(weights)) * results.width <= _MOST_HELD_OVER_A_BRANCH
            sums = unless_steady(g, sums, fades, faded) if has_room else faded()
            sums = results.multiply(g, weights, self._values[1], sums)
        else:
            weights, fades, state = self._softmax.advance(tile, [*map(self._held, dots)], state)
            self._put_weights(weights)
            self._arrive()
            finish_keys = self._fetch_next_keys(tile)
            sums = results.multiply(g, self._weights, self._values[1], self._scaled(sums, fades))
        finish_keys()
        return [*state, *sums]


def generate_attention(
    g: GpuEmitter, planner: AttentionPlanner, plan: GpuAttentionPlan, kind: type[Workgroup] = Workgroup
) -> None:
    node, tiling = planner.node, planner.tiling(plan)
    counts = [node.batch.extent, ceil_div(node.m.extent, plan.queries), ceil_div(node.n.extent, plan.columns)]
    with g.workgroups(counts[0] * counts[1] * counts[2], tiling.scores.threads) as workgroup:
        batch, row, column = unflatten(workgroup, counts)
        # The longest workgroups start first, so that the last to end are short.
        digits = zip(
            (batch, counts[1] - 1 - row if has_rising_work(node) else row, column), counts, strict=True
        )
        batch, row, column = (g.let("tile", digit, count) for digit, count in digits)
        kind(g, node, tiling, (batch, row * plan.queries, column * plan.columns)).run()
