"""Remainders and quotients of floats by long division of their mantissas.

Vulkan lets a division be 2.5 units in the last place off, and an fma round twice. Integers are exact.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..loops.expr import Expr, apply, bitcast, cast, const, select
from ..loops.functions import combine
from .arithmetic import convert
from .emitter import Emitter
from .writer import Value


@dataclass(frozen=True)
class _Format:
    word: str
    fraction_bits: int
    bias: int
    step: int  # The bits that a word has to spare above a mantissa.

    def parts(self, x: Expr) -> tuple[Expr, Expr]:
        """The mantissa as an integer, and the biased exponent, which is 1 for a subnormal."""
        bits = bitcast(x, self.word)
        exponent = combine(
            "max", apply("shr", bits, self.fraction_bits) & 2 * self.bias + 1, const(1, self.word)
        )
        return (bits & self.sign - 1) - apply("shl", exponent - 1, self.fraction_bits), exponent

    @property
    def sign(self) -> int:
        return (2 * self.bias + 2) << self.fraction_bits


_FORMATS = {"f32": _Format("u32", 23, 127, 8), "f64": _Format("u64", 52, 1023, 11)}


def remainder(g: Emitter, x: Expr, y: Expr, largest_lane: Callable[[Value], Value]) -> Value:
    """C's fmod, exactly, at any quotient. It takes a turn of a loop for each few bits of that."""
    form = _FORMATS[x.dtype]
    (top, high), (bottom, low) = form.parts(x), form.parts(y)
    is_ordinary = (abs(x) >= abs(y)) & (abs(x) < math.inf) & y.differs(0)
    distance = select(is_ordinary, high - low, 0)

    def advance(state: list[Value]) -> list[Value]:
        rest, left = map(g.wrap, state)
        shift = combine("min", left, const(form.step, form.word))
        return [g.value(apply("rem", apply("shl", rest, shift), bottom)), g.value(left - shift)]

    start = g.alike(g.value(top), g.value(distance))
    turns = g.value(cast(g.wrap(largest_lane(start[1])) / form.step + 1, "i32"))
    first, turns = g.constant(0, g.counter_dtype), convert(g, turns, g.counter_dtype)
    rest, _ = g.for_range(first, turns, start, lambda _, state: advance(state))
    # Neither product rounds: the first gives a number below two, and the second scales it to y's exponent.
    scale = bitcast(apply("shl", low, form.fraction_bits), x.dtype)
    size = cast(g.wrap(rest), x.dtype) * 2.0**-form.fraction_bits * scale
    signed = bitcast(bitcast(size, form.word) | bitcast(x, form.word) & form.sign, x.dtype)
    return g.value(select(is_ordinary, signed, select(abs(x) < abs(y), x, math.nan)))


def quotient(x: Expr, y: Expr) -> Expr:
    """x / y, rounded to nearest where all three are normal numbers."""
    form = _FORMATS[x.dtype]
    (top, high), (bottom, low) = form.parts(x), form.parts(y)
    is_smaller = cast(top < bottom, form.word)
    digits, rest = const(1, form.word), apply("shl", top, is_smaller) - bottom
    for done in range(0, form.fraction_bits, form.step):
        shift = min(form.step, form.fraction_bits - done)
        rest = apply("shl", rest, shift)
        digit = rest / bottom
        digits, rest = apply("shl", digits, shift) + digit, rest - digit * bottom
    # The quotient of two mantissas never lies halfway between two others.
    mantissa = digits + cast(rest * 2 > bottom, form.word)
    exponent = high - low - is_smaller + form.bias
    sign = (bitcast(x, form.word) ^ bitcast(y, form.word)) & form.sign
    bits = apply("shl", exponent - 1, form.fraction_bits) + mantissa | sign
    are_normal = [(abs(each) >= 2.0 ** (1 - form.bias)) & (abs(each) < math.inf) for each in (x, y)]
    return select(
        are_normal[0] & are_normal[1] & (exponent - 1 < 2 * form.bias), bitcast(bits, x.dtype), x / y
    )
