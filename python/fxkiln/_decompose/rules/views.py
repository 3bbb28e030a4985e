"""Operations whose result shares memory with their operand, as a few views with explicit arguments."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..aliasing import dense_strides, example, memory_order, same_shape, view_strides
from ..registry import Refusal, rule
from ..scalars import depends_on_data
from ..state import tracer
from .common import aten, holds, is_known, resized, wrap_dim

_STRIDED = "it reads through as_strided, which needs the layout in memory"
_NO_END = 2**63 - 1


def _view(x: Tensor, op: Any, args: tuple[Any, ...], shape: Any, strides: Any, skipped: Any = 0) -> Tensor:
    """Records `op(x, *args)`. It states the type: PyTorch 2.13's meta kernels guard on strides."""
    recorder = tracer().recorder
    return recorder.bind_view(
        recorder.blank(shape, x.dtype, strides, x.storage_offset() + skipped), x, op, args
    )


@rule(aten.alias, aten.detach)
def alias(x: Tensor) -> Tensor:
    return _view(x, aten.alias.default, (), x.shape, x.stride())


@rule(aten.detach_)
def unchanged(x: Tensor) -> Tensor:
    return x


def _resolved_shape(old: Any, shape: Any) -> list[Any]:
    shape, count = list(shape), math.prod(old)
    free = [dim for dim, size in enumerate(shape) if isinstance(size, int) and size == -1]
    if len(free) == 1:
        rest = math.prod(size for dim, size in enumerate(shape) if dim != free[0])
        if example(rest) != 0:
            shape[free[0]] = count // rest
    if any(example(size) < 0 and not depends_on_data(size) for size in shape) or not holds(
        math.prod(shape) == count
    ):
        raise RuntimeError(f"shape {shape} is invalid for a tensor of shape {list(old)}")
    return shape


@rule(aten.view.default)
def view(x: Tensor, shape: Any) -> Tensor:
    shape = _resolved_shape(x.shape, shape)
    if same_shape(shape, x.shape):
        return alias(x)
    strides = view_strides(x, shape)
    result = _view(x, aten.view.default, (shape,), shape, strides)
    if strides is None:
        tracer().recorder.value(result).layout_known = False
    return result


@rule(aten.reshape, aten._unsafe_view)
def reshape(x: Tensor, shape: Any) -> Tensor:
    shape = _resolved_shape(x.shape, shape)
    return view(x if view_strides(x, shape) is not None else tracer().copy(x), shape)


@rule(aten.flatten.using_ints, because="it rules out a dynamic size of 1")
def flatten(x: Tensor, start: int, end: int) -> Tensor:
    start, end = wrap_dim(start, x.dim()), wrap_dim(end, x.dim())
    return reshape(x, [*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]])


@rule(aten.view.dtype)
def view_as_dtype(x: Tensor, dtype: torch.dtype) -> Any:
    if dtype == x.dtype:
        return alias(x)
    if dtype.itemsize != x.dtype.itemsize:
        raise Refusal("it changes the size of an element")
    return NotImplemented


@rule(aten.squeeze)
def squeeze(x: Tensor, dims: Any = None) -> Tensor:
    dims = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    # Comparing a symbolic size records that it is not 1, and calls with size 1 are then refused.
    dims = sorted(wrap_dim(dim, x.dim()) for dim in dims if x.dim() and x.shape[dim] == 1)
    if not dims:
        return alias(x)
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    return _view(x, aten.squeeze.dims, (dims,), [x.shape[d] for d in kept], [x.stride(d) for d in kept])


@rule(aten.unsqueeze)
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim = wrap_dim(dim, x.dim() + 1)
    shape, strides = list(x.shape), list(x.stride())
    strides.insert(dim, shape[dim] * strides[dim] if dim < x.dim() else 1)
    shape.insert(dim, 1)
    return _view(x, aten.unsqueeze.default, (dim,), shape, strides)


@rule(aten.permute)
def permute(x: Tensor, dims: Any) -> Tensor:
    dims = [wrap_dim(dim, x.dim()) for dim in dims]
    if sorted(dims) != list(range(x.dim())):
        raise RuntimeError(f"{dims} is not a permutation of {x.dim()} dimensions")
    if dims == sorted(dims):
        return alias(x)
    return _view(x, aten.permute.default, (dims,), [x.shape[d] for d in dims], [x.stride(d) for d in dims])


@rule(aten.transpose.int)
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    swap = dict([pair := (wrap_dim(first, x.dim()), wrap_dim(second, x.dim())), pair[::-1]])
    return permute(x, [swap.get(dim, dim) for dim in range(x.dim())])


@rule(aten.t)
def t(x: Tensor) -> Tensor:
    if x.dim() > 2:
        raise RuntimeError(f"t() expects at most 2 dimensions, not {x.dim()}")
    return transpose(x, 0, -1)


@rule(aten.expand)
def expand(x: Tensor, shape: Any, *, implicit: bool = False) -> Tensor:
    added = len(shape) - x.dim()
    if added < 0:
        raise RuntimeError(f"cannot expand {list(x.shape)} to {list(shape)}")
    sizes, strides = list(shape[:added]), [0] * added
    for wanted, size, stride in zip(shape[added:], x.shape, x.stride(), strict=True):
        if is_known(size == 1) and not is_known(wanted == -1):
            sizes.append(wanted)
            strides.append(stride if is_known(wanted == 1) else 0)
        elif is_known(wanted == -1) or holds(wanted == size) or size == 1:
            sizes.append(size if is_known(wanted == -1) else wanted)
            strides.append(stride)
        else:
            raise RuntimeError(f"cannot expand {list(x.shape)} to {list(shape)}")
    return alias(x) if same_shape(sizes, x.shape) else _view(x, aten.expand.default, (sizes,), sizes, strides)


def _open_bound(bound: Any, size: Any, default: Any) -> Any:
    """Clamps it without deciding anything about a size that depends on tensor values."""
    if bound is None or is_known(bound >= _NO_END):
        return default if bound is None else size
    if is_known(bound >= 0) and is_known(bound <= size):
        return bound
    if not depends_on_data(bound):
        return torch.sym_max(bound + size, 0) if bound < 0 else torch.sym_min(bound, size)

    def clamped() -> Any:
        value = tracer().scalars.tensor(bound)
        return tracer().scalars.size(torch.where(value < 0, value + size, value).clamp(0, size), most=size)

    return tracer().scalars.shared(("bound", str(bound), str(size)), clamped)


def _part(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """A slice that is known to lie inside `x`."""
    arguments = (dim, start, start + length, 1)
    return _view(
        x, aten.slice.Tensor, arguments, resized(x.shape, dim, length), x.stride(), start * x.stride(dim)
    )


def leading(x: Tensor, count: Any) -> Tensor:
    """`x[:count]`, which is known to have that many rows."""
    return _part(x, 0, 0, count)


def slice_bounds(size: Any, start: Any, end: Any, step: Any) -> tuple[Any, Any, Any]:
    """Start, end and length of a slice, with `0 <= start <= end <= size`."""
    if not holds(step > 0):
        raise RuntimeError("the step of a slice must be positive")
    if any(map(depends_on_data, (size, start, end))):
        start, end = (_open_bound(bound, size, default) for bound, default in ((start, 0), (end, size)))
        end = end if is_known(end >= start) else torch.sym_max(start, end)
        return start, end, (end - start + step - 1) // step

    def clamp(bound: Any) -> Any:
        if is_known(bound >= _NO_END):
            return size
        if bound < 0:
            return bound + size if bound + size >= 0 else 0
        return bound if bound <= size else size

    start = 0 if start is None else clamp(start)
    end = size if end is None else clamp(end)
    end = end if end >= start else start
    return start, end, (end - start + step - 1) // step


def _window(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    """A slice whose start is read from a tensor. It must lie inside `x`, or its length would differ."""
    first = tracer().scalars.tensor(start)
    aten._assert_async((first >= 0) & (first + length <= x.shape[dim]), "a slice is out of range")
    length = length.node.maybe_as_int() or length if isinstance(length, torch.SymInt) else length
    indices = [*[None] * dim, first + torch.arange(length)]
    result = _view(x, aten.index.Tensor, (indices,), resized(x.shape, dim, length), x.stride())
    tracer().recorder.value(result).layout_known = False
    return result


@rule(aten.slice.Tensor)
def slice_(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    if (
        depends_on_data(start)
        and end is not None
        and is_known(step == 1)
        and not depends_on_data(end - start)
    ):
        return _window(x, dim, start, end - start)
    start, end, length = slice_bounds(x.shape[dim], start, end, step)
    if is_known(length == x.shape[dim]):
        return alias(x)
    strides = resized(x.stride(), dim, x.stride(dim) * step)
    shape = resized(x.shape, dim, length)
    return _view(x, aten.slice.Tensor, (dim, start, end, step), shape, strides, start * x.stride(dim))


@rule(aten.narrow.default, because="it cannot start at a value read from a tensor")
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    if depends_on_data(start) and not depends_on_data(length):
        return _window(x, wrap_dim(dim, x.dim()), start, length)
    if any(map(depends_on_data, (length, x.shape[dim]))):
        start = start + x.shape[dim] if is_known(start < 0) else start
        if all(map(holds, (start >= 0, length >= 0, start + length <= x.shape[dim]))):
            return _part(x, wrap_dim(dim, x.dim()), start, length)
    start = start + x.shape[dim] if start < 0 else start
    if start < 0 or length < 0 or start + length > x.shape[dim]:
        raise RuntimeError(f"{length} elements from {start} do not fit a dimension of {x.shape[dim]}")
    return slice_(x, dim, start, start + length, 1)


def wrap_index(index: Any, size: Any) -> Any:
    if index >= size or index < -size:
        raise IndexError(f"index {index} is out of range for a dimension of {size}")
    return index + size if index < 0 else index


@rule(aten.select.int)
def select(x: Tensor, dim: int, index: Any) -> Tensor:
    dim = wrap_dim(dim, x.dim())
    shape, strides = resized(x.shape, dim), resized(x.stride(), dim)
    size = x.shape[dim]
    if depends_on_data(index) or (depends_on_data(size) and not is_known((index < size) & (index >= -size))):
        indices = [*[None] * dim, torch.full((), index)]
        result = _view(x, aten.index.Tensor, (indices,), shape, strides)
        tracer().recorder.value(result).layout_known = False
        return result
    index = wrap_index(index, x.shape[dim])
    return _view(x, aten.select.int, (dim, index), shape, strides, index * x.stride(dim))


@rule(aten.unfold)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.dim() == 0:
        return slice_(unsqueeze(x, 0), 0, 0, size, 1)
    dim = wrap_dim(dim, x.dim())
    if step <= 0 or size > x.shape[dim]:
        raise RuntimeError(f"cannot take windows of {size}, {step} apart, from a dimension of {x.shape[dim]}")
    shape = [*resized(x.shape, dim, (x.shape[dim] - size) // step + 1), size]
    strides = [*resized(x.stride(), dim, x.stride(dim) * step), x.stride(dim)]
    return _view(x, aten.unfold.default, (dim, size, step), shape, strides)


@rule(aten.split_with_sizes, because=_STRIDED)
def split_with_sizes(x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    if not holds(sum(sizes) == x.shape[dim]):
        raise RuntimeError(f"sizes {list(sizes)} do not add up to {x.shape[dim]}")
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule(aten.diagonal.default, because=_STRIDED)
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    rows, columns = x.shape[-2:]
    length = torch.sym_max(torch.sym_min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = view(x, [*x.shape[:-2], rows * columns])
    if length == 0:
        return flat[..., :0]
    return flat[..., start : start + (length - 1) * (columns + 1) + 1 : columns + 1]


@rule(aten.as_strided)
def as_strided(x: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    value = tracer().recorder.value(x)
    base = value.base.tensor
    order = memory_order(base)
    if order is None or base.dtype != x.dtype or (offset is None and not value.layout_known):
        raise Refusal("the layout of its operand in memory is not known")
    start = (x.storage_offset() if offset is None else offset) - base.storage_offset()
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if math.prod(shape) != 0 and (start < 0 or last >= base.numel()):
        raise Refusal("it reads memory outside its operand")
    flat = view(permute(base, order), [base.numel()])
    if is_known(math.prod(shape) == base.numel()) and same_shape(strides, dense_strides(shape)):
        return view(flat, shape)
    return _view(flat, aten.as_strided.default, (list(shape), list(strides), start), shape, strides, start)
