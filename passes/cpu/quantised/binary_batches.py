"""Rounds activations to blocks with binary scales, as `nodes.py` describes them."""

import math
from collections.abc import Sequence

from ...._base.encodings import GROUP, LEAST_MAGNITUDE, zero_of
from ...codegen.arithmetic import operation
from ...codegen.writer import Value
from ...loops.expr import Expr, apply, bitcast, const, load, select
from ...loops.index import Index
from ...loops.quantised import is_byte
from ..intrinsics import as_vector_of
from .batches import ROUNDER, ROUNDER_BITS, Batches
from .nodes import BINARY_BIAS, HALF


class BinaryBatches(Batches):
    """A half is one vector. Its maximum and its sum each fit in 16 bits, so both halves share the lanes."""

    parts = 2

    def _merged(self, reduction: str, vectors: Sequence[Value]) -> Value:
        low, high = map(self._e.wrap, vectors)
        if reduction == "add":
            return self._e.value(low + apply("shl", high, 16))
        return self._e.value(apply("shr", low, 16) | (high & -0x10000))

    def _combined(self, reduction: str, a: Value, b: Value) -> Value:
        e, dtype = self._e, "i16" if reduction == "max" else "i32"
        return as_vector_of(e, operation(e, reduction, *(as_vector_of(e, x, dtype) for x in (a, b))), "i32")

    def _whole(self, value: Expr, inverse: Expr) -> Expr:
        return apply("fma", value, inverse, ROUNDER)  # The product is exact, so this rounds only once.

    def _low_bytes(self, parts: list[Value]) -> Value:
        low, high = (as_vector_of(self._e, part, "i8") for part in parts)
        return self._e.shuffle(low, high, range(0, 4 * GROUP, 4))

    def _scaling(self, largest: Expr) -> list[tuple[Expr, Expr]]:
        return [self._power_of_two(top) for top in (largest & 0xFFFF, apply("shr", largest, 16))]

    def _power_of_two(self, top: Expr) -> tuple[Expr, Expr]:
        """The least scale that takes the largest magnitude below 127.5. `top` is its high 16 bits."""
        least = int(math.log2(LEAST_MAGNITUDE)) + 127
        exponent = apply("max", apply("shr", top + 1, 7), least) - (127 + 6)
        if is_byte(self._store.value):
            exponent = const(0, "i32")
        base = bitcast(apply("shl", exponent - BINARY_BIAS, 23) + ROUNDER_BITS, "f32")
        return select(top < 0x7F80, base, math.nan), bitcast(apply("shl", 127 - exponent, 23), "f32")

    def _starts(self, total: Expr, place: Index) -> list[Expr]:
        total -= HALF * ROUNDER_BITS
        low = apply("shr", apply("shl", total, 16), 16)
        return [
            bitcast(load(bases, [place]), "i32") - own * zero_of(8)
            for bases, own in zip(self._scales, (low, apply("shr", total - low, 16)), strict=True)
        ]
