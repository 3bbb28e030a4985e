"""Elementwise operations, with eager's broadcasting and type promotion."""

import math
from collections.abc import Callable
from functools import reduce

from ..loops import dtypes, functions
from ..loops.expr import FALSE, Expr, apply, bitcast, cast, const, select
from ..loops.functions import combine, gelu, is_nan
from ..loops.halves import half_from_bits, half_to_bits
from ..loops.index import Index
from .builder import LoopBuilder, Rule, Scalar, Tensor, element

Operand = Tensor | Scalar


def _common_dtype(*operands: Operand) -> str:
    """As torch.result_type: 0-d tensors, and then scalars, count only if of a higher category."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    scalars = [
        "bool" if isinstance(s, bool) else "i64" if isinstance(s, int | Index) else "f32"
        for s in operands
        if not isinstance(s, Tensor)
    ]
    tiers = ([t.dtype for t in tensors if t.rank], [t.dtype for t in tensors if not t.rank], scalars)
    return max((reduce(dtypes.promote, tier) for tier in tiers if tier), key=dtypes.category)


def _arithmetic(function: Callable[..., Expr]) -> Rule:
    def rule(b: LoopBuilder, *operands: Operand) -> Tensor:
        dtype = dtypes.computed(b.dtype)
        return b.map(lambda i: function(*(element(operand, i, dtype) for operand in operands)))

    return rule


def _predicate(function: Callable[..., Expr], dtype: str | None = None) -> Rule:
    def rule(b: LoopBuilder, *operands: Operand) -> Tensor:
        common = dtype or _common_dtype(*operands)
        return b.map(lambda i: cast(function(*(element(o, i, common) for o in operands)), b.dtype))

    return rule


def _on_floats(function: Callable[[Expr], Expr], otherwise: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x) if dtypes.is_float(x.dtype) else otherwise(x)


def _named(name: str) -> Callable[..., Expr]:
    return lambda *operands: apply(name, *operands)


def _sign(x: Expr) -> Expr:
    return x if x.dtype == "bool" else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _gelu(b: LoopBuilder, x: Tensor, approximate: str = "none") -> Tensor:
    return b.map(lambda i: gelu(x.at(i), approximate))


def _truncated_remainder(x: Expr, y: Expr) -> Expr:
    return apply("fmod" if dtypes.is_float(x.dtype) else "rem", x, y)


def _signs_differ(rest: Expr, y: Expr) -> Expr:
    return rest.differs(0) & ((rest < 0) ^ (y < 0))


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = _truncated_remainder(x, y)
    return rest if rest.op == "index" else select(_signs_differ(rest, y), rest + y, rest)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    rest = _truncated_remainder(x, y)
    if not dtypes.is_float(x.dtype):
        return x / y if rest.op == "index" else x / y - cast(_signs_differ(rest, y), x.dtype)
    near = apply("exact_div", x - rest, y) - cast(_signs_differ(rest, y), x.dtype)
    below = apply("floor", near)
    return select(y.equals(0), x / y, select(near - below > 0.5, below + 1, below))


def _dividing(function: Callable[[Expr, Expr], Expr]) -> Rule:
    def rule(b: LoopBuilder, x: Operand, y: Operand) -> Tensor:
        if not dtypes.is_float(b.dtype):
            b.check(b.shape, lambda i: element(y, i, b.dtype).differs(0), "integer division by zero")
        result: Tensor = _arithmetic(function)(b, x, y)
        return result

    return rule


_DIVISIONS = {
    None: _arithmetic(_named("div")),
    "trunc": _dividing(lambda x, y: _on_floats(_named("trunc"), lambda q: q)(x / y)),
    "floor": _dividing(_floor_divide),
}


def _power(x: Expr, y: Expr) -> Expr:
    if dtypes.is_float(x.dtype):
        return functions.power(x, y)
    if x.dtype == "bool":
        return x | ~y
    bits = abs(int(y.detail)).bit_length() if y.op == "const" else min(dtypes.bits(x.dtype), 63)
    result, square = const(1, x.dtype), x
    for bit in range(bits):
        result, square = select((y & (1 << bit)).differs(0), result * square, result), square * square
    return select((y < 0) & abs(x).differs(1), 0, result)


def _shift(name: str) -> Callable[[Expr, Expr], Expr]:
    def shift(x: Expr, amount: Expr) -> Expr:
        width = dtypes.bits(x.dtype)
        beyond = const(0, x.dtype) if name == "shl" else 0 - cast(x < 0, x.dtype)
        return select((amount >= 0) & (amount < width), apply(name, x, amount & (width - 1)), beyond)

    return shift


def _clamp(b: LoopBuilder, x: Tensor, low: Scalar | None = None, high: Scalar | None = None) -> Tensor:
    bounds = {name: bound for name, bound in (("max", low), ("min", high)) if bound is not None}

    def clamp(value: Expr, *limits: Expr) -> Expr:
        for name, limit in zip(bounds, limits, strict=True):
            value = combine(name, value, limit)
        return value

    result: Tensor = _arithmetic(clamp)(b, x, *bounds.values())
    return result


def _where(b: LoopBuilder, test: Tensor, yes: Operand, no: Operand) -> Tensor:
    dtype = dtypes.computed(b.dtype)
    return b.map(lambda i: select(element(test, i, "bool"), element(yes, i, dtype), element(no, i, dtype)))


def _reinterpret(b: LoopBuilder, x: Tensor, _: int) -> Tensor:
    def value(v: Expr) -> Expr:
        if dtypes.is_half(x.dtype):
            v = half_to_bits(v, x.dtype)
        elif x.dtype == "bool":
            v = cast(v, "u8")
        if dtypes.is_half(b.dtype):
            return half_from_bits(bitcast(v, "u16"), b.dtype)
        return v.differs(0) if b.dtype == "bool" else bitcast(v, b.dtype)

    return b.map(lambda i: value(x.at(i)))


_BINARY: dict[str, Rule] = {
    "add": _arithmetic(lambda x, y, alpha: combine("add", x, combine("mul", y, alpha))),
    "sub": _arithmetic(lambda x, y, alpha: x - y * alpha),
    "mul": _arithmetic(lambda x, y: combine("mul", x, y)),
    "div": _DIVISIONS[None],
    "remainder": _dividing(_remainder),
    "fmod": _dividing(_truncated_remainder),
    **{name: _predicate(_named(name)) for name in ("eq", "ne", "lt", "le")},
    "gt": _predicate(lambda x, y: x > y),
    "ge": _predicate(lambda x, y: x >= y),
    **{f"bitwise_{name}": _arithmetic(_named(name)) for name in ("and", "or", "xor")},
}
_SAME_NAME = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
_OTHERS: dict[str, Rule] = {
    **{name: _arithmetic(_named(name)) for name in f"{_SAME_NAME} atanh erf erfc sigmoid atan2".split()},
    **{
        name: _arithmetic(_on_floats(_named(name), lambda x: x))
        for name in ("floor", "ceil", "round", "trunc")
    },
    **{f"logical_{name}": _predicate(_named(name), "bool") for name in ("and", "or", "xor")},
    **dict.fromkeys(["pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar"], _arithmetic(_power)),
    **dict.fromkeys(["div.Tensor_mode", "div.Scalar_mode"], lambda b, x, y, mode: _DIVISIONS[mode](b, x, y)),
    **{
        f"bitwise_{side}_shift.{overload}": _arithmetic(_shift(name))
        for side, name in (("left", "shl"), ("right", "shr"))
        for overload in ("Tensor", "Tensor_Scalar")
    },
    "abs": _arithmetic(abs),
    "neg": _arithmetic(lambda x: -x),
    "sign": _arithmetic(_sign),
    "reciprocal": _arithmetic(lambda x: 1 / x),
    "rsqrt": _arithmetic(lambda x: 1 / apply("sqrt", x)),
    "relu": _arithmetic(lambda x: functions.at_least(x, 0)),
    "silu": _arithmetic(lambda x: x * apply("sigmoid", x)),
    "gelu": _gelu,
    "isnan": _predicate(is_nan),
    "isinf": _predicate(_on_floats(lambda x: abs(x).equals(math.inf), lambda _: FALSE)),
    "signbit": _predicate(_on_floats(functions.sign_bit, lambda x: x < 0)),
    "logical_not": _predicate(lambda x: ~x, "bool"),
    "bitwise_not": _arithmetic(lambda x: ~x),
    "maximum": _arithmetic(lambda x, y: combine("max", x, y)),
    "minimum": _arithmetic(lambda x, y: combine("min", x, y)),
    "clamp": _clamp,
    "where.self": _where,
    "view.dtype": _reinterpret,
}

RULES: dict[str, Rule] = {
    **{
        f"aten.{name}.{overload}": rule for name, rule in _BINARY.items() for overload in ("Tensor", "Scalar")
    },
    **{f"aten.{name}": rule for name, rule in _OTHERS.items()},
    "prims.convert_element_type": lambda b, x, _: b.map(lambda i: element(x, i, b.dtype)),
}
