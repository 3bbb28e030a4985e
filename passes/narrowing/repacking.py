"""Lays out, at load, the whole numbers that a graph holds as `precision` would have stored them."""

from collections.abc import Sequence
from functools import reduce

from ..._base.encodings import GROUP, PANEL, zero_of
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, volume
from ..loops.expr import Expr, apply, cast, guarded, nonneg, substitute
from ..loops.index import ONE, ZERO, Index, Var, as_index, ceil_div, minimum, unflatten
from ..loops.nodes import Map, Node, Store, filling
from ..loops.quantised import groups_of, scale_at, shift_of, step_of, word_at
from .affine import Affine


def repacked(weight: Affine, batch: Var, n: Var, k: Sequence[Var]) -> tuple[list[Node], Expr, Expr]:
    """The nests, and then the `word` and the `scale` of a product that reads what they make."""
    shape, each_word = [*extents_of(k[:-1]), groups_of(k[-1])], 32 // weight.bits
    panel, column = Var("panel", ceil_div(n.extent, PANEL)), Var("column", PANEL)
    group, word = Var("group", volume(k[:-1]) * shape[-1]), Var("word", weight.bits)
    *taps, part = unflatten(group.index, shape)

    def at(value: Expr, step: Index) -> Expr:
        places = dict(zip(k, [*taps, part * GROUP + step], strict=True))
        return substitute(value, places | {n: minimum(panel.index * PANEL + column.index, n.extent - 1)})

    def field(number: int) -> Expr:
        step = each_word * word.index + number
        padded = guarded(nonneg(k[-1].extent - 1 - part * GROUP - step), at(weight.whole, step), 0)
        shift = shift_of(as_index(number), weight.bits).example
        return apply("shl", cast(padded + zero_of(weight.bits), "u32"), shift)

    words = Buffer(
        (batch.extent, panel.extent, group.extent * word.extent, column.extent), "u32", order=(0, 1, 2, 3)
    )
    place = (batch.index, panel.index, group.index * word.extent + word.index, column.index)
    loops = (batch, panel, Var("one", ONE) if weight.scale.variables.isdisjoint(k) else group, column)
    scales, read = filling(loops, at(weight.scale, ZERO)), (batch.index, n.index, step_of(k))
    packed = reduce(Expr.__or__, map(field, range(each_word)))
    nodes: list[Node] = [
        Map((batch, panel, group, word, column), [Store(words, place, packed)]),
        Map(loops, [scales]),
    ]
    return nodes, word_at(words, *read, weight.bits), scale_at(scales.buffer, *read)
