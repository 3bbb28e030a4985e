"""f16 and bf16 to and from their bits, in 32-bit integers, for targets with no instruction for it."""

from .expr import Expr, apply, bitcast, cast, const, select


def _right(x: Expr, amount: int) -> Expr:
    return apply("shr", x, amount)


def widen(bits: Expr, dtype: str) -> Expr:
    """The f32 value of the half in the low bits of a u32."""
    if dtype == "bf16":
        return bitcast(apply("shl", bits, 16), "f32")
    magnitude = bits & 0x7FFF
    normal = apply("shl", magnitude, 13) + select(magnitude >= 0x7C00, const(224 << 23, "u32"), 112 << 23)
    subnormal = bitcast(cast(magnitude, "f32") * 2.0**-24, "u32")
    return bitcast(select(magnitude < 0x400, subnormal, normal) | apply("shl", bits & 0x8000, 16), "f32")


def narrow(value: Expr, dtype: str) -> Expr:
    """The nearest half to an f32, ties to even, in the low bits of a u32."""
    bits = bitcast(value, "u32")
    if dtype == "bf16":
        return select(value.differs(value), 0x7FC0, _right(bits + 0x7FFF + (_right(bits, 16) & 1), 16))
    magnitude = bits & 0x7FFFFFFF
    normal = _right(magnitude - (112 << 23) + 0xFFF + (_right(magnitude, 13) & 1), 13)
    subnormal = cast(apply("round", abs(value) * 2.0**24), "u32")
    finite = select(magnitude < (113 << 23), subnormal, select(normal < 0x7C00, normal, 0x7C00))
    return select(value.differs(value), 0x7E00, finite) | (_right(bits, 16) & 0x8000)


def half_from_bits(bits: Expr, dtype: str) -> Expr:
    return widen(cast(bits, "u32"), dtype)


def half_to_bits(value: Expr, dtype: str) -> Expr:
    return cast(narrow(value, dtype), "u16")


def is_exact_in(value: Expr, half: str) -> bool:
    if value.op in ("guarded", "select"):
        return all(is_exact_in(side, half) for side in value.args[1:])
    if value.op == "const":
        return const(value.detail, half) is value
    if value.op == "neg":
        return is_exact_in(value.args[0], half)
    return half == (
        value.buffer.dtype if value.op == "load" else value.detail if value.op == "round_to" else None
    )
