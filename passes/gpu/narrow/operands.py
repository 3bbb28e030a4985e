"""Loads both sides of a quantised product as words of four signed bytes, a group of the depth at a time."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

from ...._base.encodings import GROUP, PANEL
from ...codegen.writer import Value
from ...loops.domain import extents_of, volume
from ...loops.expr import Expr, Rewriter, apply, bitcast, guarded, nonneg, select
from ...loops.halves import is_exact_in
from ...loops.index import Index, IndexLike, Var, as_index, ceil_div, unflatten
from ...loops.quantised import QuantisedProduct, groups_of, magnitude, scale_and_inverse
from ..emitter import GpuEmitter
from ..lanes import WIDTH
from ..words import load_words

WORDS = GROUP // 4  # In a group of bytes.
# An f32 whose last place is one. Adding a whole number below 2**22 to it, or to its bits, comes to the same.
WHOLE_BIAS = 1.5 * 2**23


@dataclass(eq=False)
class RoundedProduct(QuantisedProduct):
    """Already rounded: `lhs` converts an i8 whose groups lie whole in memory, and `factor` scales it."""

    factor: Expr

    @property
    def whole(self) -> Expr:
        return self.lhs.args[0]


def group_count(node: QuantisedProduct) -> Index:
    return volume(node.k[:-1]) * groups_of(node.k[-1])


class Operands:
    """Of one batch. Beyond an edge they repeat the last row, column or group, which then has no scale."""

    def __init__(self, g: GpuEmitter, node: QuantisedProduct, batch: Index) -> None:
        self._g, self._node, self._batch = g, node, batch
        self.bits, self.has_group_scales = node.bits, node.has_group_scales
        self.has_half_scales = any(is_exact_in(node.scale, half) for half in ("bf16", "f16"))

    def _depth(self, group: Index, step: IndexLike) -> dict[Var, Index]:
        g, (*taps, last) = self._g, self._node.k
        extents = [*extents_of(taps), groups_of(last)]
        digits = unflatten(g.clamped(group, group_count(self._node))[0], extents)
        *places, own = (g.let("place", *each) for each in zip(digits, extents, strict=True))
        return {**dict(zip(taps, places, strict=True)), last: own * GROUP + step}

    def _at(self, value: Expr, places: dict[Var, Index]) -> Expr:
        return Rewriter({self._node.batch: self._batch, **places})(value)

    def activations(self, row: Index, group: Index) -> list[Value]:
        """Two vectors of words, and their scale."""
        g, node = self._g, self._node
        places = {node.m: g.clamped(row, node.m.extent)[0], **self._depth(group, 0)}
        if isinstance(node, RoundedProduct):
            first = self._at(node.whole, places)
            words = [load_words(g, first.buffer, first.address + part) for part in (0, GROUP // 2)]
            scale = self._at(node.factor, places)
        else:
            words, scale = self._rounded(places)
        return [*words, g.value(select(nonneg(group_count(node) - 1 - group), scale, 0))]

    def _rounded(self, places: dict[Var, Index]) -> tuple[list[Value], Expr]:
        g, last = self._g, self._node.k[-1]
        vectors = []
        for first in range(0, GROUP, WIDTH):
            step = places[last] + first + g.lane(WIDTH)
            value = guarded(
                nonneg(last.extent - 1 - step), self._at(self._node.lhs, places | {last: step}), 0
            )
            vectors.append(g.wrap(g.broadcast(g.value(value), WIDTH)))

        def larger(a: Expr, b: Expr) -> Expr:
            return apply("max", a, b)

        by_lane = g.elements(g.value(reduce(larger, map(magnitude, vectors))))
        scale, inverse = scale_and_inverse(self._node.lhs, reduce(larger, map(g.wrap, by_lane)))

        def packed(vector: Expr) -> Value:
            whole = g.value(bitcast(apply("round", vector * inverse) + WHOLE_BIAS, "u32") & 0xFF)
            return g.value(
                reduce(or_, (apply("shl", g.wrap(x), 8 * n) for n, x in enumerate(g.elements(whole))))
            )

        words = [g.bits_as(packed(vector), "i32") for vector in vectors]
        return [g.from_elements(words[:WIDTH]), g.from_elements(words[WIDTH:])], scale

    def _columns(self, first: Index) -> dict[Var, Index]:
        g, node, per_panel = self._g, self._node, PANEL // WIDTH
        panels = ceil_div(node.n.extent, PANEL)
        panel, part = (
            g.clamped(first // PANEL, panels)[0],
            g.let("part", first // WIDTH % per_panel, per_panel),
        )
        return {node.n: panel * PANEL + part * WIDTH + g.lane(WIDTH)}

    def weights(self, column: Index, group: Index, word: IndexLike) -> Value:
        """One of the group's stored words, which are `bits` in number, for each of four columns."""
        step = self._g.let("word", as_index(word), self.bits) * (GROUP // self.bits)
        return self._g.value(self._at(self._node.word, self._columns(column) | self._depth(group, step)))

    def weight_scales(self, column: Index, group: Index) -> Value:
        scales = self._g.value(self._at(self._node.scale, self._columns(column) | self._depth(group, 0)))
        return self._g.broadcast(scales, WIDTH)

    def signed(self, stored: Value) -> list[Value]:
        """The words of bytes that stored words hold, in the order of the depth, times `widening`."""
        g, word = self._g, self._g.wrap(stored)
        unsigned = [word] if self.bits == 8 else [apply("shl", word, 4) & 0xF0F0F0F0, word & 0xF0F0F0F0]
        return [g.bits_as(g.value(each ^ 0x80808080), "i32") for each in unsigned]


def widening(bits: int) -> int:
    """Four bits become the high half of a byte, where their sign needs no extending."""
    return 1 << 8 - bits
