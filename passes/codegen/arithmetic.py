"""The one table of scalar operations, for every target. Each works on scalars and on vectors."""

from ..loops import dtypes
from .writer import Value, Writer, mlir_type

_FLOAT = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul", "div", "neg")},
    **{name: f"math.{name}" for name in ("sqrt", "floor", "ceil", "trunc", "fma")},
    "abs": "math.absf",
    "round": "math.roundeven",
}
_INTEGER = {name: f"arith.{name}i" for name in ("add", "sub", "mul", "and", "or", "xor", "shl")}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


def operation(w: Writer, op: str, *operands: Value) -> Value:
    values = w.alike(*operands)
    first = values[0]
    listed = f"{', '.join(map(str, values))} : {first.type}"
    sign = "u" if dtypes.is_unsigned(first.dtype) else "s"
    if op in _FLOAT_PREDICATES:
        if dtypes.is_float(first.dtype):
            return w.pure(f"arith.cmpf {_FLOAT_PREDICATES[op]}, {listed}", "bool", first.width)
        return w.pure(f"arith.cmpi {op if op in ('eq', 'ne') else sign + op}, {listed}", "bool", first.width)
    if dtypes.is_float(first.dtype):
        name = _FLOAT[op]
    elif op == "abs":
        zero = w.constant(0, first.dtype)
        return w.select(operation(w, "lt", first, zero), operation(w, "sub", zero, first), first)
    elif op in ("div", "rem"):
        return _divide(w, op, sign, *values)
    else:
        name = _INTEGER.get(op) or f"arith.{op}{sign}i"
    result = w.pure(f"{name} {listed}", first.dtype, first.width)
    return Value(result.name, first.dtype, first.width)


def _divide(w: Writer, op: str, sign: str, x: Value, y: Value) -> Value:
    """The processor traps on a zero divisor, which a guard reports, and on the least integer over -1."""
    zero, one = (w.constant(number, x.dtype) for number in (0, 1))
    negates = w.constant(0, "bool") if sign == "u" else operation(w, "eq", y, w.constant(-1, x.dtype))
    safe = w.select(operation(w, "or", operation(w, "eq", y, zero), negates), one, y)
    result = w.pure(f"arith.{op}{sign}i {x}, {safe} : {x.type}", x.dtype, x.width)
    return w.select(negates, operation(w, "sub", zero, result), result)


def reinterpret(w: Writer, x: Value, dtype: str, name: str = "bitcast") -> Value:
    wanted = mlir_type(dtype, x.width)
    result = x if wanted == x.type else w.pure(f"arith.{name} {x} : {x.type} to {wanted}", dtype, x.width)
    return Value(result.name, dtype, x.width)


def convert(w: Writer, x: Value, dtype: str) -> Value:
    """As a C cast, except that a float out of an integer's range gives a fixed value, not poison."""
    if "index" in (x.dtype, dtype):
        return reinterpret(w, x, dtype, "index_cast")
    grows = x.dtype == "bool" or dtypes.SIZES[dtype] > dtypes.SIZES[x.dtype]
    sign = "u" if dtypes.is_unsigned(x.dtype) else "s"
    if not dtypes.is_float(x.dtype):
        name = f"{sign}itofp" if dtypes.is_float(dtype) else f"ext{sign}i" if grows else "trunci"
        return reinterpret(w, x, dtype, name)
    if dtypes.is_float(dtype):
        return reinterpret(w, x, dtype, "extf" if grows else "truncf")
    wide = "i64" if dtypes.SIZES[dtype] == 8 or dtype == "u32" else "i32"
    least = dtypes.limits(wide)[0]
    fits = operation(w, "lt", operation(w, "abs", x), w.constant(-least, x.dtype))
    whole = reinterpret(w, w.select(fits, x, w.constant(least, x.dtype)), wide, "fptosi")
    return convert(w, whole, dtype)
