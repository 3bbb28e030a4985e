"""Attention that never stores its scores: each tile of keys updates a running maximum, total and result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ..codegen.writer import Value
from ..loops.expr import Expr, Rewriter, apply, const, guarded, nonneg, substitute
from ..loops.functions import softmax_scale, softmax_shift
from ..loops.index import ZERO, Index, as_index, ceil_div, unflatten
from ..loops.nodes import Attention
from .attention_plan import AttentionPlanner, AttentionTiling, attention_operands
from .emitter import GpuEmitter
from .engines import MmaEngine
from .epilogue import run_stores
from .exchange import reduce_across
from .plans import GpuAttentionPlan
from .shared import Shared
from .tiles import Placed


def generate_attention(g: GpuEmitter, planner: AttentionPlanner, plan: GpuAttentionPlan) -> None:
    node, tiling = planner.node, planner.tiling(plan)
    counts = [
        node.batch.extent,
        ceil_div(node.m.extent, tiling.scores.rows),
        ceil_div(node.n.extent, tiling.results.columns),
    ]
    with g.workgroups(counts[0] * counts[1] * counts[2], tiling.scores.threads) as workgroup:
        digits = zip(unflatten(workgroup, counts), counts, strict=True)
        batch, row, column = (g.let("tile", digit, count) for digit, count in digits)
        _Workgroup(g, node, tiling, (batch, row * tiling.scores.rows, column * tiling.results.columns)).run()


class _Workgroup:
    def __init__(
        self, g: GpuEmitter, node: Attention, tiling: AttentionTiling, corner: tuple[Index, Index, Index]
    ) -> None:
        self._g, self._node, self._tiling, self._corner = g, node, tiling, corner
        self._memory = Shared(g, tiling.words, tiling.scores.word)
        starts = [sum(tile.words for tile in tiling.tiles[:n]) for n in range(len(tiling.tiles))]
        self._tiles = [
            Placed(t, self._memory, as_index(start)) for t, start in zip(tiling.tiles, starts, strict=True)
        ]
        self._operands = [
            replace(o, value=substitute(o.value, {node.batch: corner[0]})) for o in attention_operands(node)
        ]
        self._rows = [
            g.clamped(corner[1] + row, node.m.extent)[0] for row in tiling.scores.own_rows(g.thread)
        ]
        self._pieces = ceil_div(node.depth.extent, tiling.tiles[0].depth)

    def run(self) -> None:
        g, node, tiling, count = self._g, self._node, self._tiling, len(self._rows)
        if self._pieces == 1:
            self._operands[0].fetch(g, self._tiles[0], self._corner[1], ZERO)()
        step = g.variable("keys", ceil_div(node.key.extent, tiling.scores.columns))

        def advance(state: list[Value]) -> list[Value]:
            return self._advance(
                step.index * tiling.scores.columns,
                state[:count],
                state[count : 2 * count],
                state[2 * count :],
            )

        start = [g.constant(number, node.dtype) for number in (-math.inf, 0) for _ in range(count)]
        state = g.fold(step, start + tiling.results.zeros(g), advance)
        totals = reduce_across(g, "add", state[count : 2 * count], tiling.team)
        scales = [softmax_scale(g.wrap(total), node.safe) for total in totals]
        if node.key.extent.static is None:
            scales = [guarded(nonneg(node.key.extent - 1), scale, 0) for scale in scales]
        run_stores(
            g, node, tiling.results, self._scaled(state[2 * count :], scales), self._memory, self._corner
        )

    def _scaled(self, sums: Sequence[Value], factors: Sequence[Expr]) -> list[Value]:
        rows = zip(self._tiling.results.by_row(sums), factors, strict=True)
        return [self._g.value(self._g.wrap(vector) * factor) for row, factor in rows for vector in row]

    def _dots(self, first_key: Index) -> list[Value]:
        """Also brings in the values, which arrive while the scores are being worked on."""
        g, engine = self._g, self._tiling.scores
        (queries, keys, values), piece = self._operands, g.variable("piece", self._pieces)

        def body(sums: list[Value]) -> list[Value]:
            first = piece.index * self._tiles[0].tile.depth
            g.barrier()
            if self._pieces != 1:
                queries.fetch(g, self._tiles[0], self._corner[1], first)()
            keys.fetch(g, self._tiles[1], first_key, first)()
            g.commit_copies()
            with g.where(nonneg(-piece.index)):
                values.fetch(g, self._tiles[2], self._corner[2], first_key)()
            g.commit_copies()
            g.await_copies(1)
            g.barrier()
            return engine.multiply(g, self._tiles[0], self._tiles[1], sums)

        return g.fold(piece, engine.zeros(g), body)

    def _at(self, value: Expr, row: Index, key: Index, beyond: float, dot: Value | None = None) -> Expr:
        g, node = self._g, self._node
        key += g.lane(self._tiling.scores.width)
        here = Rewriter(
            {node.batch: self._corner[0], node.m: row, node.key: key},
            {node.dot: g.wrap(dot)} if dot else None,
        )
        return guarded(nonneg(node.key.extent - 1 - key), here(value), const(beyond, node.dtype))

    def _within_thread(self, reduction: str, vectors: Sequence[Value]) -> Value:
        join = partial(self._g.combine, reduction)
        return reduce(join, self._g.elements(reduce(join, vectors)))

    def _advance(
        self, first_key: Index, largest: list[Value], totals: list[Value], sums: list[Value]
    ) -> list[Value]:
        g, node, tiling = self._g, self._node, self._tiling
        columns = tiling.scores.own_columns(g.thread)
        scores = [
            [
                g.broadcast(
                    g.value(self._at(node.score, row, first_key + column, -math.inf, dot)),
                    tiling.scores.width,
                )
                for column, dot in zip(columns, dots, strict=True)
            ]
            for row, dots in zip(self._rows, tiling.scores.by_row(self._dots(first_key)), strict=True)
        ]
        peaks = reduce_across(
            g,
            "max_of_numbers",
            [self._row_peak(*pair) for pair in zip(largest, scores, strict=True)],
            tiling.team,
        )
        fades, grown, weighted = [], [], []
        for row, old, peak, total, vectors in zip(self._rows, largest, peaks, totals, scores, strict=True):
            shift = softmax_shift(g.wrap(peak), safe=True)
            fades.append(apply("exp_nonpositive", g.wrap(old) - shift))
            powers = [apply("exp_nonpositive", g.wrap(vector) - shift) for vector in vectors]
            added = self._within_thread("add", [*map(g.value, powers)])
            grown.append(g.value(apply("fma", g.wrap(total), fades[-1], g.wrap(added))))
            weights = [
                node.weight if node.weight.op == "const" else self._at(node.weight, row, first_key + c, 0)
                for c in columns
            ]
            weighted += [g.value(power * weight) for power, weight in zip(powers, weights, strict=True)]
        return [*peaks, *grown, *self._accumulate(weighted, self._scaled(sums, fades))]

    def _row_peak(self, so_far: Value, scores: Sequence[Value]) -> Value:
        # Starting from a number keeps a NaN out; it reaches the result through its own exponential.
        join = partial(self._g.combine, "max_of_numbers")
        return reduce(join, [element for vector in scores for element in self._g.elements(vector)], so_far)

    def _accumulate(self, weighted: list[Value], sums: list[Value]) -> list[Value]:
        g, scores, results = self._g, self._tiling.scores, self._tiling.results
        if not isinstance(results, MmaEngine):
            for row, vectors in zip(scores.own_rows(g.thread), scores.by_row(weighted), strict=True):
                for column, vector in zip(scores.own_columns(g.thread), vectors, strict=True):
                    self._tiles[3].put(g, row, column, vector, along_k=True)
        g.await_copies(0)
        g.barrier()
        if isinstance(results, MmaEngine):
            return results.multiply(g, weighted, self._tiles[2], sums)
        return results.multiply(g, self._tiles[3], self._tiles[2], sums)
