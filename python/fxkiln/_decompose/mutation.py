"""In-place, `out=` and foreach operations, as their functional forms and a write."""

import functools
from typing import Any

import torch
from torch import Tensor

from .aliasing import same_shape
from .registry import Refusal, overloads
from .state import tracer

aten = torch.ops.aten


def _written(op: Any) -> list[Any]:
    return [a for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


def _operand_types(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments if not argument.is_out]


@functools.cache
def functional_form(op: Any) -> Any:
    """The overload that returns what `op` writes, or None."""
    namespace, name = op._schema.name.split("::")
    if any(argument.is_out for argument in op._schema.arguments):
        names = [name]
    elif name.startswith("__i"):
        names = [f"__{name[3:]}"]
    elif name.endswith("_"):
        names = [name[:-1], f"{name}functional"]
    else:
        return None
    for candidate in names:
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in overloads(packet) if packet is not None else ():
            schema = overload._schema
            same_operands = _operand_types(overload) == _operand_types(op)
            if same_operands and not schema.is_mutable and len(schema.returns) == len(_written(op)):
                return overload
    return None


def apply(op: Any, functional: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    outs = [kwargs.pop(argument.name) for argument in op._schema.arguments if argument.is_out]
    results = functional(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return become(args[0], results)
    targets = outs or args[:1]
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        if outs and not same_shape(target.shape, result.shape):
            become(target, result.to(target.dtype, copy=True))
        else:
            store(target, result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def store(target: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a {result.dtype} result cannot be stored in a {target.dtype} tensor")
    tracer().recorder.write(target, result.to(target.dtype).expand(target.shape))
    return target


def become(tensor: Tensor, other: Tensor) -> Tensor:
    """Gives `tensor` the shape and contents of `other`, as `t_` and `resize_` do."""
    if id(tensor) in tracer().inputs:
        raise Refusal("it changes the shape of an input or weight")
    tracer().recorder.rebind(tensor, other)
    with torch.utils._mode_utils.no_dispatch():
        tensor.as_strided_(other.shape, other.stride(), other.storage_offset())
    return tensor


def for_each(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name = op._schema.name.removeprefix("aten::_foreach_")
    if name == "norm":
        return [torch.linalg.vector_norm(tensor, args[1], dtype=args[2]) for tensor in args[0]]
    count = len(next(operand for operand in args if isinstance(operand, list)))
    results = []
    for index in range(count):
        operands = [operand[index] if isinstance(operand, list) else operand for operand in args]
        base = name.removesuffix("_")
        if base in ("addcmul", "addcdiv"):
            scale = operands[3][index] if isinstance(operands[3], Tensor) else operands[3]
            combine = torch.mul if base == "addcmul" else torch.div
            result = operands[0] + combine(scale * operands[1], operands[2])
        elif base in ("maximum", "minimum"):
            result = (torch.clamp_min if base == "maximum" else torch.clamp_max)(*operands)
        else:
            result = getattr(aten, base)(*operands, **kwargs)
        results.append(result if base == name else store(operands[0], result))
    return results if op._schema.returns else None
