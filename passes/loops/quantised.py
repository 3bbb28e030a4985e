"""Products whose weights are 8-bit or 4-bit whole numbers, laid out as `_base/encodings.py` says."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..._base.encodings import GROUP, LEAST_MAGNITUDE, PANEL, zero_of
from .buffer import Buffer
from .domain import extents_of, indices_of, volume
from .expr import Expr, apply, bitcast, cast, const, index_value, load, select
from .index import ZERO, Index, Var, ceil_div, flatten
from .lines import Lines as Lines
from .lines import by_pixel, by_row
from .nodes import Product


@dataclass(eq=False)
class QuantisedProduct(Product):
    """result = the sum over `k` of lhs(batch, m, k), rounded to 8 bits, times a whole weight and `scale`.

    The last loop of `k` is cut into groups, and `lhs` is rounded in each as `scale_and_inverse` says. Within
    a group the sum is exact. `word` is the load that holds the weight at (batch, n, k), and `scale` that
    weight's scale: the same along all of `k`, or along each group.
    """

    k: tuple[Var, ...]
    bits: int
    lhs: Expr
    word: Expr
    scale: Expr

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.batch, self.m, self.n, *self.k

    @property
    def flops(self) -> int:
        return 2 * volume(self.loops).example

    @property
    def has_group_scales(self) -> bool:
        return not self.scale.variables.isdisjoint(self.k)

    @property
    def weight(self) -> Expr:
        return whole_number(self.word, step_of(self.k), self.bits) * self.scale


def groups_of(depth: Var) -> Index:
    return ceil_div(depth.extent, GROUP)


def step_of(k: Sequence[Var]) -> Index:
    """The place along the stored depth, where each run of the last loop is padded to whole groups."""
    return flatten(indices_of(k), [*extents_of(k[:-1]), groups_of(k[-1]) * GROUP])


def word_at(words: Buffer, batch: Index, column: Index, step: Index, bits: int) -> Expr:
    return load(words, [batch, column // PANEL, step // (32 // bits), column % PANEL])


def scale_at(scales: Buffer, batch: Index, column: Index, step: Index) -> Expr:
    return load(
        scales, [batch, column // PANEL, ZERO if scales.shape[2] == 1 else step // GROUP, column % PANEL]
    )


def shift_of(step: Index, bits: int) -> Index:
    """Where in its word the weight at `step` starts."""
    return step % 4 * 8 + (step % 8 // 4 * 4 if bits == 4 else 0)


def whole_number(word: Expr, step: Index, bits: int) -> Expr:
    """The weight at `step` of the depth before it is scaled, as an f32."""
    stored = apply("shr", word, cast(index_value(shift_of(step, bits)), "u32")) & (1 << bits) - 1
    return cast(cast(stored, "i32") - zero_of(bits), "f32")


def magnitude(value: Expr) -> Expr:
    """An i32 in the order of the absolute values, with infinity and then NaN above all numbers."""
    return bitcast(value, "i32") & 0x7FFFFFFF


def is_byte(value: Expr) -> bool:
    """Whether it is an i8 as a float, which needs no rounding."""
    return value.op == "cast" and value.args[0].dtype == "i8"


def scale_and_inverse(values: Expr, largest: Expr) -> tuple[Expr, Expr]:
    """For a group of `values`, from its largest `magnitude`. Each becomes round(value * inverse).

    A NaN or an infinity makes the scale NaN, whatever whole numbers come out.
    """
    if is_byte(values):
        return const(1, "f32"), const(1, "f32")
    top = bitcast(largest, "f32")
    top = select(top < LEAST_MAGNITUDE, LEAST_MAGNITUDE, top)
    return select(largest < 0x7F800000, top * (1 / 127), float("nan")), 127 / top


def lines_of(node: QuantisedProduct) -> tuple[Lines, list[Index]]:
    """What to round ahead of a product, and the element of that which `lhs` is."""
    return by_pixel(node.lhs, node.k) or by_row(node.lhs, node.loops[:2] + node.k)


def is_decoded(operand: Expr) -> bool:
    """Whether it is a constant made from whole numbers, which a copy at load would widen."""
    return operand.is_constant and any(
        each.dtype in ("i8", "u8", "u32") and len(each.variables) > 1 for each in operand.loads
    )
