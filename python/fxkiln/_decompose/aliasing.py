"""Which traced tensors share memory, so that a write through one is seen through the others.

Tensors in the traced graph are values. A `Storage` names the node that holds its current value,
and a view is the chain of operations that leads to it from the storage's base.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


@dataclass(eq=False)
class Storage:
    version: int = 0
    constant: Tensor | None = None
    # Set when a view of it had to be traced as a copy.
    frozen: bool = False
    region: Any = None  # The only one that may write to it.


@dataclass(eq=False)
class Value:
    """A traced tensor: a base, or `op(parent, *args)`. `node` is stale if `version` is."""

    tensor: Tensor
    node: fx.Node
    storage: Storage
    version: int = 0
    parent: "Value | None" = None
    op: Any = None
    args: tuple[Any, ...] = ()
    # False once a view had to be taken that eager would refuse for these strides.
    layout_known: bool = True

    @property
    def base(self) -> "Value":
        value = self
        while value.parent is not None:
            value = value.parent
        return value


def write_through(op: Any, args: Sequence[Any], parent: Tensor, new: Tensor) -> Tensor:
    """`parent` with the elements of its view `op(parent, *args)` replaced by `new`."""
    if op is aten.alias.default:
        return new
    if op in (aten.view.default, aten.squeeze.dims, aten.unsqueeze.default):
        return new.view(parent.shape)
    if op is aten.view.dtype:
        return new.view(parent.dtype)
    if op is aten.permute.default:
        order = [dim % parent.dim() for dim in args[0]]
        return new.permute(sorted(range(len(order)), key=order.__getitem__))
    if op is aten.slice.Tensor:
        return aten.slice_scatter.default(parent, new, *args)
    if op is aten.select.int:
        return aten.select_scatter.default(parent, new, *args)
    if op is aten.index.Tensor:
        return aten.index_put.default(parent, args[0], new)
    positions = op(torch.arange(parent.numel()).view(parent.shape), *args)
    return parent.reshape(-1).index_put((positions,), new).view(parent.shape)


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> list[Any]:
    """Strides of a dense tensor whose dimensions lie in `order`, outermost first."""
    strides: list[Any] = [1] * len(shape)
    step: Any = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (shape[dim] if isinstance(shape[dim], torch.SymInt) else max(shape[dim], 1))
    return strides


def example(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is not None:
        return size.node.hint
    env = size.node.shape_env
    return int(size.node.expr.xreplace({**env.backed_var_to_val, **env.real_tensor_prop_unbacked_vals}))


def memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions of `tensor`, outermost in memory first. None if it has gaps or overlaps."""
    order = sorted(range(tensor.dim()), key=lambda dim: -example(tensor.stride(dim)))
    dense = dense_strides(tensor.shape, order)
    matches = (
        example(size) <= 1 or example(stride) == example(wanted)
        for size, stride, wanted in zip(tensor.shape, tensor.stride(), dense, strict=True)
    )
    return order if all(matches) else None


def view_strides(tensor: Tensor, shape: Sequence[Any]) -> list[Any] | None:
    """Strides that show `tensor` in `shape` without a copy, as eager decides at the example sizes."""
    if any(example(size) == 0 for size in shape):
        return dense_strides(shape)
    chunks: list[tuple[Any, int]] = []  # Runs that are contiguous in memory: inner stride, elements.
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if example(size) == 1:
            continue
        if chunks and example(stride) == example(chunks[-1][0]) * chunks[-1][1]:
            chunks[-1] = (chunks[-1][0], chunks[-1][1] * example(size))
        else:
            chunks.append((stride, example(size)))
    strides: list[Any] = []
    step, left = chunks.pop(0) if chunks else (1, 1)
    for size in reversed(shape):
        if left == 1 and example(size) != 1:
            if not chunks:  # The sizes agree only at run time.
                return None
            step, left = chunks.pop(0)
        if left % example(size):
            return None
        strides.append(step)
        step, left = step * size, left // example(size)
    return strides[::-1]


def same_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=True)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


@functools.cache
def is_view(op: Any) -> bool:
    return any(r.alias_info is not None and not r.alias_info.is_write for r in op._schema.returns)
