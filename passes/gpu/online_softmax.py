"""Turns each tile of attention's dot products into weights, in the threads that hold them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np

from ..codegen.writer import Value
from ..loops.expr import FALSE, TRUE, Expr, Rewriter, apply, const, guarded, nonneg, select, substitute, walk
from ..loops.functions import softmax_scale
from ..loops.index import Index
from ..loops.nodes import Attention, AttentionGradient
from ..schedule.inline import cost
from .emitter import GpuEmitter
from .exchange import reduce_across
from .key_range import KeyRange

_LOG2_E = math.log2(math.e)
# Below this, the rounding of a scaled maximum moves every weight by a factor that f16 has room for.
_LARGEST_ROUNDED = 2.0**26
# In powers of two. With that factor, f16 has room for this one too.
_LONGEST_LAG = 8
# A dearer weight, such as dropout's, is not emitted a second time for the tiles that need no bounds.
_DEAREST_TWICE = 6


@dataclass(frozen=True)
class Holding:
    """A thread has a vector of `width` scores at each of its `columns`, for each of its `rows` in turn.

    Both count from the tile's corner. A `team` of neighbouring threads has all the columns of its rows.
    """

    rows: Sequence[Index]
    columns: Sequence[Index]
    width: int
    team: int


class OnlineSoftmax:
    """Its state, which the loop over tiles carries, is each row's maximum and total. A gradient has none.

    If the weights will be rounded to halves (`is_rounded`), a scale and a shift take one instruction.
    """

    def __init__(
        self,
        g: GpuEmitter,
        node: Attention,
        keys: KeyRange,
        corner: tuple[Index, Index],
        holding: Holding,
        is_rounded: bool,
    ) -> None:
        """`corner` is the batch and the first row."""
        self._g, self._node, self._keys, self._holding = g, node, keys, holding
        self._batch, self._first_row = corner
        self._rows = [g.clamped(corner[1] + row, node.m.extent)[0] for row in holding.rows]
        self._is_gradient = isinstance(node, AttentionGradient)
        self._scores, self._scale = (node.score, keys.clear_score), None
        if is_rounded and not self._is_gradient and (found := _without_scale(self._scores, node.dot)):
            self._scores, self._scale = found

    def start(self) -> list[Value]:
        g, node = self._g, self._node
        # Nothing would lift these out of the loop, whose barriers might order them.
        if not any(e.op == "guarded" for e in walk([node.score, node.weight])):
            for found in (*node.score.loads, *node.weight.loads):
                for row in self._rows if node.key not in found.variables else ():
                    g.value(substitute(found, {node.batch: self._batch, node.m: row}))
        # A finite maximum makes the weights of a row of nothing but -inf zeros.
        numbers = () if self._is_gradient else (float(np.finfo(f"float{node.dtype[1:]}").min), 0)
        return [g.constant(number, node.dtype) for number in numbers for _ in self._rows]

    def advance(
        self, tile: Index, dots: Sequence[Sequence[Value]], state: Sequence[Value]
    ) -> tuple[list[Value], list[Value] | None, list[Value]]:
        """The weights, the factor by which each row's sums so far fade, and the next state.

        `dots` has the vectors of each of the node's dot products.
        """
        g, node, count = self._g, self._node, len(self._rows)
        scores = self._each(tile, self._keys.is_clear(tile), self._scores, dots, -math.inf)
        powers, fades, state = list(scores), None, list(state)
        if self._is_gradient:
            powers = [g.value(apply("exp_nonpositive", g.wrap(score))) for score in scores]
        else:
            by_row = _in_rows(scores, count)
            peaks = self._peaks(by_row, state[:count])
            fades = [self._fade(*pair) for pair in zip(state[:count], peaks, strict=True)]
            rows = [self._powers(*pair) for pair in zip(by_row, peaks, strict=True)]
            totals = [self._total(*each) for each in zip(state[count:], fades, rows, strict=True)]
            powers, state = [power for row in rows for power in row], [*peaks, *totals]
        if node.weight.op == "const":
            return [g.value(g.wrap(power) * node.weight) for power in powers], fades, state
        is_whole = nonneg(node.key.extent - (tile + 1) * self._keys.keys)
        if is_whole is not TRUE and cost(node.weight) > _DEAREST_TWICE:
            is_whole = FALSE
        weights = self._each(tile, is_whole, (node.weight, node.weight), dots, 0)
        return [g.combine("mul", *pair) for pair in zip(powers, weights, strict=True)], fades, state

    def finish(self, state: Sequence[Value], is_storing: Expr = TRUE) -> list[Value] | None:
        """The factor that normalises each row's sums. Runs the stores of rows, if `is_storing`."""
        g, node, count = self._g, self._node, len(self._rows)
        if self._is_gradient:
            return None
        totals = [*map(g.wrap, reduce_across(g, "add", state[count:], self._holding.team))]
        for offset, row, peak, total in zip(self._holding.rows, self._rows, state, totals, strict=False):
            if not node.row_stores:
                break
            largest = g.wrap(peak)
            if self._scale is not None:
                largest = largest / self._factor(largest) * self._scale
            largest = select(total.equals(0), -math.inf, largest)
            here = Rewriter(
                {node.batch: self._batch, node.m: row}, {node.largest: largest, node.total: total}
            )
            is_inside = nonneg(node.m.extent - 1 - self._first_row - offset)
            with g.where(is_storing & is_inside & nonneg(-(g.thread % self._holding.team))):
                g.store_all([store.rewritten(here) for store in node.row_stores])
        has_keys = nonneg(node.key.extent - 1)
        return [g.value(select(has_keys, softmax_scale(total, node.safe), 0)) for total in totals]

    def _each(
        self,
        tile: Index,
        is_clear: Expr,
        forms: Sequence[Expr],
        dots: Sequence[Sequence[Value]],
        beyond: float,
    ) -> list[Value]:
        """An expression at each of the thread's vectors: the second of its `forms` on a clear tile."""
        g, node, holding = self._g, self._node, self._holding
        places = [(row, column) for row in self._rows for column in holding.columns]

        def evaluate(value: Expr, is_inside: bool) -> list[Value]:
            results = []
            for (row, column), *vectors in zip(places, *dots, strict=True):
                key = tile * self._keys.keys + column + g.lane(holding.width)
                slots = {dot.slot: g.wrap(vector) for dot, vector in zip(node.dots, vectors, strict=True)}
                here = Rewriter({node.batch: self._batch, node.m: row, node.key: key}, slots)(value)
                if not is_inside:
                    here = guarded(nonneg(node.key.extent - 1 - key), here, const(beyond, node.dtype))
                results.append(g.broadcast(g.value(here), holding.width))
            return results

        masked, clear = partial(evaluate, forms[0], False), partial(evaluate, forms[1], True)
        if is_clear.op == "const":
            return clear() if is_clear is TRUE else masked()
        return g.branch(g.value(~is_clear), masked, clear)

    def _larger(self, a: Value, b: Value) -> Value:
        """Never a NaN, if `a` is not. One reaches the result through its own exponential."""
        g = self._g
        return g.native("maxnum", [a, b]) if g.device.api == "cuda" else g.combine("max_of_numbers", a, b)

    def _peaks(self, scores: Sequence[Sequence[Value]], before: Sequence[Value]) -> list[Value]:
        """With a scale, they are the scaled maximums."""
        g, team = self._g, self._holding.team
        rows = [[element for vector in row for element in g.elements(vector)] for row in scores]
        if self._scale is None:
            rows = [[so_far, *row] for so_far, row in zip(before, rows, strict=True)]
        elif g.device.api != "cuda":
            rows = [[g.constant(-math.inf, "f32"), *row] for row in rows]
        peaks, distance = [reduce(self._larger, row) for row in rows], 1
        while distance < min(team, g.device.subgroup) and self._node.dtype == "f32":
            peaks, distance = [self._larger(peak, g.exchange(peak, distance)) for peak in peaks], 2 * distance
        peaks = reduce_across(g, "max_of_numbers", peaks, team // distance, distance)
        if self._scale is None:
            return peaks
        scaled = [g.wrap(peak) * self._factor(g.wrap(peak) * (self._scale * _LOG2_E)) for peak in peaks]
        pairs = zip(before, scaled, strict=True)
        if self._node.row_stores:
            return [self._larger(so_far, g.value(peak)) for so_far, peak in pairs]
        # A shift that lags a little behind the maximum is as good, and then the sums seldom fade.
        return [g.value(select(peak - g.wrap(old) > _LONGEST_LAG, peak, g.wrap(old))) for old, peak in pairs]

    def _factor(self, scaled_peak: Expr) -> Expr:
        """For a huge maximum, which leaves the other scores far below, a power of two: it does not round."""
        assert self._scale is not None
        factor = const(self._scale * _LOG2_E, "f32")
        return select(abs(scaled_peak) < _LARGEST_ROUNDED, factor, 2.0 ** math.ceil(math.log2(factor.detail)))

    def _fade(self, before: Value, peak: Value) -> Value:
        g = self._g
        drop = g.wrap(before) - g.wrap(peak)
        return g.value(apply("exp_nonpositive", drop)) if self._scale is None else g.exp2(g.value(drop))

    def _powers(self, scores: Sequence[Value], peak: Value) -> list[Value]:
        g, shift = self._g, self._g.wrap(peak)
        if self._scale is None:
            return [g.value(apply("exp_nonpositive", g.wrap(score) - shift)) for score in scores]
        return [g.exp2(g.value(apply("fma", g.wrap(score), self._factor(shift), -shift))) for score in scores]

    def _total(self, before: Value, fade: Value, powers: Sequence[Value]) -> Value:
        g, add = self._g, partial(self._g.combine, "add")
        added = reduce(add, g.elements(reduce(add, powers)))
        return g.value(apply("fma", g.wrap(before), g.wrap(fade), g.wrap(added)))


def unless_steady(
    g: GpuEmitter, sums: list[Value], fades: Sequence[Value] | None, faded: Callable[[], list[Value]]
) -> list[Value]:
    """The sums as they are, if none of this thread's rows fades. The branch also keeps them in place."""
    if fades is None:
        return sums
    moves = reduce(or_, (g.wrap(fade).differs(1) for fade in fades))
    return g.branch(g.value(moves), faded, lambda: sums)


def scaled_rows(g: GpuEmitter, sums: Sequence[Value], factors: Sequence[Value] | None) -> list[Value]:
    if factors is None:
        return list(sums)
    rows = zip(_in_rows(sums, len(factors)), factors, strict=True)
    return [g.combine("mul", vector, factor) for row, factor in rows for vector in row]


def _in_rows(vectors: Sequence[Value], rows: int) -> list[Sequence[Value]]:
    count = len(vectors) // rows
    return [vectors[first : first + count] for first in range(0, len(vectors), count)]


def _without_scale(scores: tuple[Expr, Expr], dot: Expr) -> tuple[tuple[Expr, Expr], float] | None:
    """Both scores over one positive constant, if all else that they do is to put -inf in places."""

    def is_mask(value: Expr) -> bool:
        if value.op in ("select", "guarded"):
            return dot not in walk(value.args[:1]) and all(map(is_mask, value.args[1:]))
        return value.op == "const" and value.detail in (0, -math.inf)

    def peeled(value: Expr) -> tuple[Expr, float] | None:
        if value is dot:
            return dot, 1.0
        if value.op in ("mul", "div") and value.args[1].op == "const" and 0 < value.args[1].detail < math.inf:
            factor = value.args[1].detail ** (1 if value.op == "mul" else -1)
            return (inner[0], inner[1] * factor) if (inner := peeled(value.args[0])) else None
        is_choice = value.op in ("select", "guarded") and dot not in walk(value.args[:1])
        sides = [side for side in value.args[is_choice:] if not is_mask(side)]
        if (is_choice or value.op == "add") and len(sides) == 1 and (inner := peeled(sides[0])):
            return Rewriter(exprs={sides[0]: inner[0]})(value), inner[1]
        return None

    masked, clear = map(peeled, scores)
    if masked is None or clear is None or masked[1] != clear[1] or not 2**-20 < masked[1] * _LOG2_E <= 1:
        return None
    return (masked[0], clear[0]), masked[1]
