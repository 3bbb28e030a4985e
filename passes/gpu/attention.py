"""Attention that never stores its scores: each tile of keys updates a running maximum, total and result."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.expr import Expr, Rewriter, apply, const, guarded, nonneg, substitute
from ..loops.functions import softmax_scale, softmax_shift
from ..loops.index import ZERO, Index, as_index, ceil_div, unflatten
from ..loops.nodes import Attention
from .device import Device, Refusal
from .emitter import GpuEmitter
from .engines import Engine, FmaEngine, MmaEngine
from .epilogue import epilogue_words, run_stores
from .exchange import reduce_across
from .precision import multiplied_as
from .shared import Shared
from .tiles import Operand, Placed, Tile

_USEFUL_BYTES = 100 << 10


@dataclass(frozen=True)
class _Plan:
    """Both products give a thread the same rows, which it shares with the `team` of threads next to it."""

    scores: Engine
    results: Engine
    team: int
    tiles: tuple[Tile, ...]  # Queries, keys, values and, unless they stay in registers, probabilities.

    @property
    def words(self) -> int:
        return max(sum(tile.words for tile in self.tiles), epilogue_words(self.results))


def _operands(node: Attention) -> list[Operand]:
    return [
        Operand(node.queries, node.m, node.depth),
        Operand(node.keys, node.key, node.depth),
        Operand(node.values, node.n, node.key),
    ]


def _even_pieces(size: int, longest: int, unit: int) -> int:
    return math.ceil(size / math.ceil(size / longest) / unit) * unit


def _plans(node: Attention, device: Device) -> Iterator[_Plan]:
    """Best first. A head that is too deep is taken in pieces, and one too wide by several workgroups."""
    operands = _operands(node)
    kind = multiplied_as([operand.value for operand in operands], device, tf32=False)
    queries, keys = node.m.extent.example, node.key.extent.example
    fills_device = node.batch.extent.example * math.ceil(queries / 64) >= device.processors // 2
    most_rows = 64 if queries > 32 and fills_device else 32 if queries > 16 else 16
    are_copied = device.async_copy and all(operand.is_plain(kind) for operand in operands)
    shapes = [
        (64, 64, 128),
        (64, 32, 128),
        (64, 32, 64),
        (32, 32, 64),
        (32, 32, 32),
        (16, 32, 16),
        (16, 16, 8),
    ]
    for rows, span, head in shapes:
        rows, span = min(rows, most_rows), min(span, 64 if keys > 32 else 32)
        scores: Engine
        if dtypes.is_half(kind):
            head, span = (head, span) if are_copied else (min(head, 64), min(span, 32))
            scores, team, unit = MmaEngine(max(rows, 32), span, kind, max(rows, 32) // 16, 1), 4, 16
        else:
            head, span = (min(head, 32), min(span, 32)) if kind == "f64" else (head, span)
            team = span // 4
            scores, unit = FmaEngine(rows, span, kind, rows // 4, team), span
        depth = _even_pieces(node.depth.extent.example, head, 16 if dtypes.is_half(kind) else 8)
        results = replace(scores, columns=_even_pieces(node.n.extent.example, max(head, unit), unit))
        sizes = [(scores.rows, depth), (span, depth), (results.columns, span)]
        tiles = [scores.tile(*size, operand.along_k) for size, operand in zip(sizes, operands, strict=True)]
        if isinstance(scores, FmaEngine):
            tiles.append(scores.tile(rows, span, along_k=True))
        if scores.threads % device.subgroup == 0:
            yield _Plan(scores, results, team, tuple(tiles))


def _plan_for(node: Attention, device: Device) -> _Plan:
    for plan in _plans(node, device):
        exchanged = (
            0 if plan.team <= device.subgroup and node.dtype == "f32" else plan.scores.rows * plan.team
        )
        if (plan.words + exchanged) * dtypes.SIZES[node.dtype] <= min(device.shared_bytes, _USEFUL_BYTES):
            return plan
    raise Refusal("no tile fits in the target's shared memory")


def generate_attention(g: GpuEmitter, node: Attention) -> Engine:
    plan = _plan_for(node, g.device)
    counts = [
        node.batch.extent,
        ceil_div(node.m.extent, plan.scores.rows),
        ceil_div(node.n.extent, plan.results.columns),
    ]
    with g.workgroups(counts[0] * counts[1] * counts[2], plan.scores.threads) as workgroup:
        digits = zip(unflatten(workgroup, counts), counts, strict=True)
        batch, row, column = (g.let("tile", digit, count) for digit, count in digits)
        _Workgroup(g, node, plan, (batch, row * plan.scores.rows, column * plan.results.columns)).run()
    return plan.scores


class _Workgroup:
    def __init__(
        self, g: GpuEmitter, node: Attention, plan: _Plan, corner: tuple[Index, Index, Index]
    ) -> None:
        self._g, self._node, self._plan, self._corner = g, node, plan, corner
        self._memory = Shared(g, plan.words, plan.scores.word)
        starts = [sum(tile.words for tile in plan.tiles[:n]) for n in range(len(plan.tiles))]
        self._tiles = [
            Placed(t, self._memory, as_index(start)) for t, start in zip(plan.tiles, starts, strict=True)
        ]
        self._operands = [
            replace(o, value=substitute(o.value, {node.batch: corner[0]})) for o in _operands(node)
        ]
        self._rows = [g.clamped(corner[1] + row, node.m.extent)[0] for row in plan.scores.own_rows(g.thread)]
        self._pieces = ceil_div(node.depth.extent, plan.tiles[0].depth)

    def run(self) -> None:
        g, node, plan, count = self._g, self._node, self._plan, len(self._rows)
        if self._pieces == 1:
            self._operands[0].fetch(g, self._tiles[0], self._corner[1], ZERO)()
        step = g.variable("keys", ceil_div(node.key.extent, plan.scores.columns))

        def advance(state: list[Value]) -> list[Value]:
            return self._advance(
                step.index * plan.scores.columns, state[:count], state[count : 2 * count], state[2 * count :]
            )

        start = [g.constant(number, node.dtype) for number in (-math.inf, 0) for _ in range(count)]
        state = g.fold(step, start + plan.results.zeros(g), advance)
        totals = reduce_across(g, "add", state[count : 2 * count], plan.team)
        scales = [softmax_scale(g.wrap(total), node.safe) for total in totals]
        if node.key.extent.static is None:
            scales = [guarded(nonneg(node.key.extent - 1), scale, 0) for scale in scales]
        run_stores(
            g, node, plan.results, self._scaled(state[2 * count :], scales), self._memory, self._corner
        )

    def _scaled(self, sums: Sequence[Value], factors: Sequence[Expr]) -> list[Value]:
        rows = zip(self._plan.results.by_row(sums), factors, strict=True)
        return [self._g.value(self._g.wrap(vector) * factor) for row, factor in rows for vector in row]

    def _dots(self, first_key: Index) -> list[Value]:
        """Also brings in the values, which arrive while the scores are being worked on."""
        g, engine = self._g, self._plan.scores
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
        key += g.lane(self._plan.scores.width)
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
        g, node, plan = self._g, self._node, self._plan
        columns = plan.scores.own_columns(g.thread)
        scores = [
            [
                g.broadcast(
                    g.value(self._at(node.score, row, first_key + column, -math.inf, dot)), plan.scores.width
                )
                for column, dot in zip(columns, dots, strict=True)
            ]
            for row, dots in zip(self._rows, plan.scores.by_row(self._dots(first_key)), strict=True)
        ]
        peaks = reduce_across(
            g,
            "max_of_numbers",
            [self._row_peak(*pair) for pair in zip(largest, scores, strict=True)],
            plan.team,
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
        g, scores, results = self._g, self._plan.scores, self._plan.results
        if not isinstance(results, MmaEngine):
            for row, vectors in zip(scores.own_rows(g.thread), scores.by_row(weighted), strict=True):
                for column, vector in zip(scores.own_columns(g.thread), vectors, strict=True):
                    self._tiles[3].put(g, row, column, vector, along_k=True)
        g.await_copies(0)
        g.barrier()
        if isinstance(results, MmaEngine):
            return results.multiply(g, weighted, self._tiles[2], sums)
        return results.multiply(g, self._tiles[3], self._tiles[2], sums)
