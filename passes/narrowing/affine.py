"""Recognises a value as a small whole number that is shifted and scaled."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..loops import dtypes
from ..loops.expr import Expr, cast, const, guarded

_NOTHING, _UNIT = const(0, "f32"), const(1, "f32")


@dataclass(frozen=True)
class Affine:
    """(whole - zero) * scale + offset. `whole` is an i32 from -2**(bits - 1) up, and the others are f32."""

    whole: Expr
    bits: int
    zero: Expr
    scale: Expr = _UNIT
    offset: Expr = _NOTHING

    @property
    def has_offset(self) -> bool:
        return not is_zero(self.offset)

    @property
    def intercept(self) -> Expr:
        """The value where `whole` is 0."""
        return self.offset if is_zero(self.zero) else self.offset - self.zero * self.scale


def is_zero(value: Expr) -> bool:
    return value.op == "const" and value.detail == 0


def bounds(value: Expr) -> tuple[int, int]:
    """Of an integer."""
    least, most = map(int, dtypes.limits(value.dtype))
    found = None
    if value.op == "const":
        found = value.detail, value.detail
    elif value.op in ("select", "guarded"):
        lows, highs = zip(*map(bounds, value.args[1:]), strict=True)
        found = min(lows), max(highs)
    elif value.op == "cast" and not dtypes.is_float(value.args[0].dtype):
        found = bounds(value.args[0])
    elif value.op in ("and", "shr", "add", "sub") and value.args[1].op == "const":
        (low, high), number = bounds(value.args[0]), value.args[1].detail
        if value.op in ("add", "sub"):
            number *= 1 if value.op == "add" else -1
            found = low + number, high + number
        elif number >= 0:
            found = (0, number) if value.op == "and" else (low >> number, high >> number)
    return found if found and least <= found[0] and found[1] <= most else (least, most)


def as_affine(value: Expr, varies: Callable[[Expr], bool]) -> Affine | None:
    """Of its parts, only `whole` `varies`. Roundings to a half type are left out."""
    if not varies(value) or value.dtype == "bool":
        return None
    if not dtypes.is_float(value.dtype):
        low, high = bounds(value)
        if high - low < 256:
            bits = 4 if high - low < 16 else 8
            half = 1 << bits - 1
            middle = 0 if -half <= low and high < half else low + half
            return Affine(cast(value, "i32") - middle, bits, const(-middle, "f32"))
        if dtypes.bits(value.dtype) < 32:  # Its arithmetic may wrap round.
            return None
    if value.op in ("cast", "round_to"):
        (source,) = value.args
        truncates = dtypes.is_float(source.dtype) and not dtypes.is_float(value.dtype)
        is_unsigned = value.dtype.startswith("u")
        return None if truncates or is_unsigned else as_affine(source, varies)
    if value.op == "guarded":
        return _padded(value, varies)
    if value.op not in ("add", "sub", "mul", "div") or value.dtype.startswith("u"):
        return None
    inner, other = value.args
    if value.op in ("add", "mul") and varies(other):
        inner, other = other, inner
    if varies(other) or (found := as_affine(inner, varies)) is None:
        return None
    other = cast(other, "f32")
    if value.op in ("add", "sub"):
        if found.scale is _UNIT and not found.has_offset:
            return replace(found, zero=found.zero + other if value.op == "sub" else found.zero - other)
        return replace(found, offset=found.offset - other if value.op == "sub" else found.offset + other)
    if not dtypes.is_float(value.dtype):
        return None
    factor = other if value.op == "mul" else 1 / other
    offset = found.offset * factor if found.has_offset else found.offset
    return replace(found, scale=found.scale * factor, offset=offset)


def _padded(value: Expr, varies: Callable[[Expr], bool]) -> Affine | None:
    """Padding with zeros is padding with the whole number that stands for zero."""
    test, inside, outside = value.args
    found = as_affine(inside, varies) if is_zero(outside) else None
    if found is None or found.has_offset or found.zero.op != "const":
        return None
    zero, half = found.zero.detail, 1 << found.bits - 1
    # A scale that is read by place could only be read inside the padding.
    if not zero.is_integer() or not -half <= zero < half or found.scale.variables & test.variables:
        return None
    return replace(found, whole=guarded(test, found.whole, int(zero)))
