"""Copies, casts, concatenation, padding and writes into slices."""

from typing import Any

import torch
from torch import Tensor

from .. import mutation
from ..aliasing import dense_strides, memory_order, same_shape
from ..registry import Refusal, rule
from ..state import tracer
from .common import aten, is_known, pad_dim, prims, resized, wrap_dim
from .views import slice_bounds, wrap_index

_GATHERS = "it gathers every element by a tensor of indices"


def strides_like(x: Tensor, memory_format: Any) -> list[Any]:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return dense_strides(x.shape, [0, *range(2, x.dim()), 1])
    return dense_strides(x.shape, None if memory_format == torch.contiguous_format else memory_order(x))


@rule(
    aten.clone,
    aten.lift_fresh,
    aten.lift_fresh_copy,
    aten._lazy_clone,
    prims.clone,
    because="its lift_fresh is a view, and a write to it would change the constant",
)
def clone(x: Tensor, *, memory_format: Any = None) -> Tensor:
    return tracer().copy(x, strides_like(x, memory_format))


@rule(aten.contiguous, because="it rules out a dynamic size of 1")
def contiguous(x: Tensor, *, memory_format: Any) -> Tensor:
    memory_format = memory_format or torch.contiguous_format
    wanted = strides_like(x, memory_format)
    matches = (
        is_known(n == 1) or is_known(a == b) for n, a, b in zip(x.shape, x.stride(), wanted, strict=True)
    )
    return x if all(matches) else clone(x, memory_format=memory_format)


@rule(prims.convert_element_type)
def convert_element_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == x.dtype:
        return clone(x)
    result = tracer().recorder.blank(x.shape, dtype, strides_like(x, None))
    return tracer().recorder.record(prims.convert_element_type.default, (x, dtype), {}, result)


@rule(aten._to_copy, because="it fails an assertion on a sparse layout")
def to_copy(x: Any, *, dtype: Any, layout: Any, memory_format: Any, **_: Any) -> Tensor:
    if not isinstance(x, Tensor):  # As `vmap` promotes a Python number.
        return torch.full((), x, dtype=dtype)
    if layout not in (None, torch.strided):
        raise Refusal(f"{layout} tensors are not supported")
    return clone(prims.convert_element_type(x, dtype or x.dtype), memory_format=memory_format)


@rule(aten.copy.default)
def copy(x: Tensor, source: Any, non_blocking: bool) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.full_like(x, source)
    while source.dim() > x.dim():
        source = source.select(0, 0) if source.shape[0] == 1 else source.expand(x.shape)
    return source.to(x.dtype).expand(x.shape)


@rule(prims.copy_to)
def copy_to(x: Tensor, source: Tensor) -> Tensor:
    return x.copy_(source)


@rule(aten.resize_, aten.resize_as_)
def resize_(x: Tensor, shape: Any, *, memory_format: Any) -> Tensor:
    shape = shape.shape if isinstance(shape, Tensor) else shape
    if same_shape(shape, x.shape):
        return x
    result = x.new_zeros(shape)
    if x.numel():
        kept = min(x.numel(), result.numel())
        result = pad_dim(x.as_strided([kept], [1]), 0, 0, result.numel() - kept).view(shape)
    return mutation.become(x, result)


@rule(aten.cat.default, prims.cat)
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    dtype = tensors[0].dtype
    for part in tensors:
        dtype = torch.promote_types(dtype, part.dtype)
    # A 1-D empty tensor joins anything.
    parts = [part for part in tensors if not same_shape(part.shape, [0])] or tensors[:1]
    dim = wrap_dim(dim, parts[0].dim()) if not same_shape(parts[0].shape, [0]) else 0
    others = resized(parts[0].shape, dim)
    if any(part.dim() != parts[0].dim() or resized(part.shape, dim) != others for part in parts):
        raise RuntimeError(f"cannot join shapes {[list(part.shape) for part in parts]} along {dim}")
    parts = [part.to(dtype) for part in [p for p in parts if not is_known(p.shape[dim] == 0)] or parts[:1]]
    if len(parts) == 1:
        return parts[0]
    result = tracer().recorder.blank(resized(parts[0].shape, dim, sum(p.shape[dim] for p in parts)), dtype)
    return tracer().recorder.record(aten.cat.default, (parts, dim), {}, result)


@rule(aten.constant_pad_nd)
def constant_pad_nd(x: Tensor, amounts: Any, value: Any) -> Tensor:
    """Crops first, so that the primitive only ever adds elements."""
    amounts, shape = list(amounts), list(x.shape)
    for index in range(0, len(amounts), 2):
        dim = x.dim() - 1 - index // 2
        before, after = amounts[index : index + 2]
        shape[dim] += before + after
        if not (before >= 0 and after >= 0):
            x = x.narrow(dim, -min(before, 0), x.shape[dim] + min(before, 0) + min(after, 0))
            amounts[index : index + 2] = max(before, 0), max(after, 0)
    if all(is_known(amount == 0) for amount in amounts):
        return x
    result = tracer().recorder.blank(shape, x.dtype)
    return tracer().recorder.record(aten.constant_pad_nd.default, (x, amounts, value), {}, result)


def _overwritten(op: Any, x: Tensor, source: Tensor, shape: list[Any], *args: Any) -> Tensor:
    if list(source.shape) != shape:
        raise RuntimeError(f"expected a source of shape {shape}, not {list(source.shape)}")
    result = tracer().recorder.blank(x.shape, x.dtype, strides_like(x, None))
    return tracer().recorder.record(op, (x, source.to(x.dtype), *args), {}, result)


@rule(aten.slice_scatter)
def slice_scatter(x: Tensor, source: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    start, end, length = slice_bounds(x.shape[dim], start, end, step)
    if is_known(length == x.shape[dim]) and source.shape == x.shape:
        return source.to(x.dtype)
    shape = resized(x.shape, dim, length)
    return _overwritten(aten.slice_scatter.default, x, source, shape, dim, start, end, step)


@rule(aten.select_scatter)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    index = wrap_index(index, x.shape[dim])
    return _overwritten(aten.select_scatter.default, x, source, resized(x.shape, dim), dim, index)


@rule(aten.diagonal_scatter, because="it copies through as_strided, and may scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    result = x.clone()
    result.diagonal(offset, first, second).copy_(source)
    return result


@rule(prims.as_strided_scatter)
def as_strided_scatter(x: Tensor, source: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    if memory_order(x) is None:
        raise Refusal("the layout of its operand in memory is not known")
    result = x.clone()
    result.as_strided(shape, strides, None if offset is None else offset - x.storage_offset()).copy_(source)
    return result


@rule(aten.flip, prims.rev)
def flip(x: Tensor, dims: Any) -> Tensor:
    dims = [wrap_dim(dim, x.dim()) for dim in dims if x.dim() and not is_known(x.shape[dim] <= 1)]
    return tracer().emit(aten.flip.default, x, dims) if dims else x


@rule(aten.roll)
def roll(x: Tensor, shifts: Any, dims: Any) -> Tensor:
    if x.dim() == 0 or is_known(x.numel() == 0):
        return x
    if not dims:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        arguments = (x, [shift], [wrap_dim(dim, x.dim())])
        x = tracer().recorder.record(
            aten.roll.default, arguments, {}, tracer().recorder.blank(x.shape, x.dtype)
        )
    return x


@rule(aten.repeat, because="it constrains dynamic sizes")
def repeat(x: Tensor, counts: Any) -> Tensor:
    sizes = [1] * (len(counts) - x.dim()) + list(x.shape)
    pairs = list(zip(counts, sizes, strict=True))
    spread = x.view([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs])


def _padded_by(x: Tensor, amounts: Any, edges: Any) -> Tensor:
    for index in range(0, len(amounts), 2):
        dim = x.dim() - 1 - index // 2
        before, after = amounts[index : index + 2]
        first, last = edges(x, dim, max(before, 0), max(after, 0))
        x = pad_dim(torch.cat([first, x, last], dim), dim, min(before, 0), min(after, 0))
    return x


@rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d, because=_GATHERS)
def reflection_pad(x: Tensor, amounts: Any) -> Tensor:
    def edges(x: Tensor, dim: int, before: Any, after: Any) -> tuple[Tensor, Tensor]:
        return x.narrow(dim, 1, before).flip(dim), x.narrow(dim, x.shape[dim] - 1 - after, after).flip(dim)

    return _padded_by(x, amounts, edges)


@rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d, because=_GATHERS)
def replication_pad(x: Tensor, amounts: Any) -> Tensor:
    def edges(x: Tensor, dim: int, before: Any, after: Any) -> tuple[Tensor, Tensor]:
        first, last = x.narrow(dim, 0, 1), x.narrow(dim, -1, 1)
        return first.expand(resized(x.shape, dim, before)), last.expand(resized(x.shape, dim, after))

    return _padded_by(x, amounts, edges)


def _copying(view: Any) -> Any:
    return lambda *args, **kwargs: view(*args, **kwargs)


for _name in ("detach", "select", "slice", "split"):
    rule(getattr(aten, f"{_name}_copy"))(_copying(getattr(aten, _name)))
