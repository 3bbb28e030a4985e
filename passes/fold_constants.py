"""Drops arithmetic and casts that change nothing, and folds views of a filled tensor.

Exact, but for the sign of a zero in x + 0. Whatever depends on weights alone is not folded here,
since no pass reads a weight: it runs once, at load.
"""

from iree.compiler.ir import Operation, Value

from .._base.dtypes import TABLE
from .loops import dtypes
from .rewrite import Builder, Pass, rule
from .torch_ir import dtype, number, producer, same_shape, shape

_CAST = "prims.convert_element_type"
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


@rule(*(f"aten.{name}.{overload}" for name in _NEUTRAL for overload in ("Tensor", "Scalar")))
def neutral_operand(op: Operation, build: Builder) -> Value | None:
    x, y, *alpha = op.operands
    if number(y) != _NEUTRAL[op.name.split(".")[2]] or (alpha and number(alpha[0]) != 1):
        return None
    return x if x.type == op.result.type and same_shape(x, op.result) else None


@rule(_CAST)
def needless_cast(op: Operation, build: Builder) -> Value | None:
    x = op.operands[0]
    if dtype(x) == dtype(op.result):
        return x
    widening = producer(x, _CAST)
    if widening is None or widening.operands[0].type != op.result.type:
        return None
    narrow, wide = dtype(op.result), dtype(x)
    both_floats = dtypes.is_float(narrow) and dtypes.is_float(wide)
    return widening.operands[0] if both_floats and dtypes.SIZES[wide] > dtypes.SIZES[narrow] else None


@rule(*(f"aten.{name}" for name in ("view", "permute", "expand", "slice.Tensor", "select.int", "unsqueeze")))
def view_of_full(op: Operation, build: Builder) -> Value | None:
    full, sizes = producer(op.operands[0], "aten.full"), shape(op.result)
    if full is None or not all(isinstance(size, int) for size in sizes):
        return None
    code = TABLE[dtype(op.result)].scalar_type
    return build("aten.full", list(sizes), full.operands[1], code, None, None, None, like=op.result)


PASS = Pass("fold-constants", rules=[neutral_operand, needless_cast, view_of_full])
