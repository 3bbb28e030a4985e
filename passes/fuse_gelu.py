"""x/2 * (1 + erf(x / sqrt(2))) -> gelu(x), and likewise its tanh polynomial, however they are factored.

Constants may differ from the exact ones in their seventh digit, as models spell them.
"""

import math

import numpy as np
from iree.compiler.ir import Operation, Value
from numpy.polynomial import Polynomial

from .loops import dtypes
from .rewrite import Builder, Pass, rule
from .step import Decline
from .torch_ir import dtype, number, op_name, producer, same_shape, use_count

_X = Polynomial([0, 1])
_ARGUMENTS = {
    "aten.erf": ("none", _X / math.sqrt(2)),
    "aten.tanh": ("tanh", math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)),
}
_MULTIPLICATIONS = ("aten.mul.Tensor", "aten.mul.Scalar")
_ADDITIONS = ("aten.add.Tensor", "aten.add.Scalar")
_DEPTH = 6


def _polynomial(value: Value, x: Value, depth: int = _DEPTH) -> Polynomial | None:
    """`value` as a polynomial in `x`."""
    if value == x:
        return _X
    if (known := number(value)) is not None:
        return Polynomial([known])
    op = producer(
        value, *_MULTIPLICATIONS, *_ADDITIONS, "aten.div.Tensor", "aten.div.Scalar", "aten.pow.Tensor_Scalar"
    )
    if op is None or depth == 0:
        return None
    parts = [_polynomial(operand, x, depth - 1) for operand in op.operands]
    left, right, alpha = parts[0], parts[1], parts[-1]
    if left is None or right is None or alpha is None:
        return None
    if op_name(op) in _ADDITIONS:
        return left + right * alpha
    if op_name(op) in _MULTIPLICATIONS:
        return left * right
    if right.degree() > 0 or right.coef[0] == 0:
        return None
    if op_name(op) == "aten.pow.Tensor_Scalar":
        return left ** int(right.coef[0]) if right.coef[0] in (2, 3) else None
    return left / right.coef[0]


def _factors(value: Value, depth: int) -> list[Value]:
    op = producer(value, *_MULTIPLICATIONS)
    if op is None or depth == 0 or use_count(value) > 1:
        return [value]
    return [factor for operand in op.operands for factor in _factors(operand, depth - 1)]


def _gate(value: Value) -> Operation | None:
    """The erf or tanh in 1 + erf(...) or 1 + tanh(...)."""
    add = producer(value, *_ADDITIONS)
    if add is None or number(add.operands[1]) != 1 or number(add.operands[2]) != 1:
        return None
    return producer(add.operands[0], *_ARGUMENTS)


@rule(*_MULTIPLICATIONS)
def gelu(mul: Operation, build: Builder) -> Value | Decline | None:
    factors = [factor for operand in mul.operands for factor in _factors(operand, 1)]
    gates = [(factor, gate) for factor in factors if (gate := _gate(factor)) is not None]
    others = [factor for factor in factors if number(factor) != 0.5 and _gate(factor) is None]
    if (len(factors), len(gates), len(others)) != (3, 1, 1):
        return None
    ((gated, gate),), (x,) = gates, others
    if x.type != mul.result.type or not same_shape(x, mul.result) or not dtypes.is_float(dtype(x)):
        return None
    if (argument := _polynomial(gate.operands[0], x)) is None:
        return None

    approximation, wanted = _ARGUMENTS[op_name(gate)]
    if not np.abs((argument - wanted).coef).max() <= (1e-15 if dtype(x) == "f64" else 2e-7):
        return Decline("the constants are not GELU's")
    if use_count(gated) > 1 or use_count(gate.result) > 1:
        return Decline("an intermediate has another user and would be computed twice")

    return build("aten.gelu", x, approximation, like=mul.result)


PASS = Pass("fuse-gelu", rules=[gelu], fuses=True)
