"""Pointwise operations: legal scalar operands for the primitives, and the rest in terms of them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._base.primitives import POINTWISE
from ..registry import RULES, Refusal, rule
from ..scalars import depends_on_data
from ..state import tracer
from .common import aten, common_dtype, floating, prims, widened

_SIBLINGS = (
    ("Tensor", "Scalar"),
    ("Tensor_mode", "Scalar_mode"),
    ("Tensor_Tensor", "Tensor_Scalar"),
    ("Tensor", "Tensor_Scalar"),
)


def _sibling(op: Any, side: int) -> Any:
    """The primitive like `op` whose second operand is a tensor (`side` 0) or a number (`side` 1)."""
    for pair in _SIBLINGS:
        if op._overloadname == pair[1 - side] and f"{op.overloadpacket}.{pair[side]}" in POINTWISE:
            return getattr(op.overloadpacket, pair[side])
    return None


def as_operand(number: Any, other: Any) -> Tensor:
    """A 0-d tensor that promotes with `other` as `number` does."""
    if isinstance(number, Tensor):
        return number
    kind = number.node.pytype if hasattr(number, "node") else type(number)
    plain = other if isinstance(other, Tensor) else type(other)() if not hasattr(other, "node") else 0
    return torch.full((), number, dtype=torch.result_type(plain, kind()))


def _legal_scalars(op: Any) -> Callable[..., Any]:
    def binary(x: Any, y: Any, *rest: Any, **options: Any) -> Any:
        alpha = rest[0] if rest else options.get("alpha")
        if depends_on_data(alpha):
            return op.overloadpacket(x, y * alpha)
        if op is aten.pow.Scalar:
            return aten.pow.Tensor_Tensor(as_operand(x, y), y) if depends_on_data(x) else NotImplemented
        if not isinstance(x, Tensor):
            return op(as_operand(x, y), y, *rest, **options)
        if isinstance(y, Tensor):
            return NotImplemented
        with_tensor, with_number = _sibling(op, 0), _sibling(op, 1)
        named = {**options, **({"alpha": alpha} if alpha is not None else {})}
        if depends_on_data(y) or isinstance(y, torch.SymBool) or not (with_tensor or with_number):
            return (with_tensor or op)(x, as_operand(y, x), **named)
        if op in (aten.add.Scalar, aten.sub.Scalar) and x._has_symbolic_sizes_strides:  # type: ignore[attr-defined]
            # PyTorch 2.13's meta kernel fixes the sizes of an operand that it must convert.
            return tracer().emit(op, x.to(common_dtype(x, y)), y, *rest, **options)
        return with_number(x, y, **named) if with_number else NotImplemented

    return binary


for _name in sorted(POINTWISE - {"prims.convert_element_type.default", "aten.view.dtype"}):
    _op = getattr(getattr(aten, _name.split(".")[1]), _name.split(".")[2])
    if [argument.name for argument in _op._schema.arguments][1:2] in (["other"], ["exponent"]):
        RULES[_op] = _legal_scalars(_op)


@rule(aten.where.self)
def where(condition: Tensor, x: Any, y: Any) -> Any:
    x, y = as_operand(x, y), as_operand(y, x)
    dtype = torch.result_type(x, y)
    return tracer().emit(aten.where.self, condition.bool(), x.to(dtype), y.to(dtype))


@rule(aten.masked_fill, because="it rules out a dynamic size of 1")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    value = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(mask, value, x)


@rule(aten.clamp, because="with tensors as bounds it takes eight operations for two")
def clamp(x: Tensor, low: Any, high: Any) -> Any:
    if not any(isinstance(bound, Tensor) or depends_on_data(bound) for bound in (low, high)):
        undefined = any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high))
        return torch.full_like(floating(x), math.nan) if undefined else NotImplemented
    x = x if low is None else torch.maximum(x, as_operand(low, x))
    return x if high is None else torch.minimum(x, as_operand(high, x))


rule(aten.__lshift__)(lambda x, y: torch.bitwise_left_shift(x, y))
rule(aten.__rshift__)(lambda x, y: torch.bitwise_right_shift(x, y))
rule(aten._conj, aten._conj_physical)(lambda x: aten.alias(x))
rule(aten.remainder.Scalar_Tensor, because="it widens a number read from a tensor to f64")(
    lambda number, y: torch.remainder(as_operand(number, y), y)
)
rule(aten.angle)(lambda x: torch.where(x.isnan(), x, (x < 0).to(floating(x).dtype) * math.pi))


@rule(aten.ldexp.Tensor, because="its power of two may overflow where the product does not")
def ldexp(x: Tensor, exponent: Tensor) -> Any:
    """An integer exponent is applied in three parts."""
    if exponent.is_floating_point() or not x.is_floating_point():
        return NotImplemented
    result, limit = widened(x), 3000 if x.dtype == torch.float64 else 360
    exponent = exponent.long().clamp(-limit, limit)
    third = exponent.div(3, rounding_mode="trunc")
    for part in (third, third, exponent - 2 * third):
        result = result * part.to(result.dtype).exp2()
    return result.to(x.dtype)


@rule(aten._local_scalar_dense, prims.item)
def item(x: Tensor) -> Any:
    if x.numel() != 1:
        raise RuntimeError(f"a tensor with {x.numel()} elements cannot be converted to a number")
    value = tracer().recorder.value(x)
    if value.parent is None and value.storage.constant is not None:
        with torch.utils._mode_utils.no_dispatch():
            return value.storage.constant.item()
    return tracer().scalars.item(x)


@rule(aten._assert_async)
def assert_async(condition: Tensor, message: str = "an assertion in the model failed") -> None:
    condition = condition.reshape(()).bool()
    tracer().recorder.record(aten._assert_async.msg, (condition, message), {}, None)


@rule(aten._assert_scalar)
def assert_scalar(condition: Any, message: str) -> None:
    if depends_on_data(condition):
        if not tracer().scalars.assume(condition, message):
            assert_async(tracer().scalars.tensor(condition), message)
    elif not condition:
        raise RuntimeError(message)


@rule(aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def constrain_range(size: Any, *, min: Any, max: Any) -> None:
    for condition in (min is None or size >= min, max is None or size <= max):
        assert_scalar(condition, f"a size is outside the range [{min}, {max}]")


@rule(aten._assert_tensor_metadata)
def nothing(*_: Any, **__: Any) -> None:
    return None


@rule(aten.equal, aten.allclose)
def truth_value(*_: Any) -> None:
    raise Refusal("it turns tensor values into a Python bool")
