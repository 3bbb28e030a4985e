"""Gathers and scatters, with integer indices and one reduction each."""

import math
from itertools import starmap, zip_longest
from typing import Any

import torch
from torch import Tensor

from .. import flow
from ..registry import Refusal, rule
from ..scalars import depends_on_data
from ..state import tracer
from . import selection
from .common import (
    along,
    aten,
    common_dtype,
    gather_clamped,
    highest,
    holds,
    is_known,
    lowest,
    resized,
    wrap_dim,
)

_WRAPS = "it accepts negative indices, which eager rejects"
_MOST_COMPARED_MEMBERS = 48
_MASKS = (torch.bool, torch.uint8)


def _like(op: Any, shape: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tracer().recorder.record(op, (x, *args), kwargs, tracer().recorder.blank(shape, x.dtype))


def _is_constant(mask: Tensor) -> bool:
    value = tracer().recorder.value(mask)
    return value.parent is None and value.storage.constant is not None


def _integer_indices(x: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            result.append(index)
            continue
        if index.dim() == 0:
            raise Refusal("a mask of rank 0 must be the only index")
        selection.require_fit(x, len(result), index)
        if not _is_constant(index):
            result += selection.coordinates(index)
            continue
        constant: Any = tracer().recorder.value(index).storage.constant
        with torch.utils._mode_utils.no_dispatch():
            places = constant.nonzero().unbind(1)
        result += [tracer().recorder.literal(place) for place in places]
    return result


def _only_mask(indices: list[Any]) -> tuple[int, Tensor] | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].dtype in _MASKS else None


@rule(aten.index.Tensor)
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    if (only := _only_mask(indices)) and not (_is_constant(only[1]) and only[1].dim()):
        return selection.selected(x, *only)
    return tracer().emit(aten.index.Tensor, x, _integer_indices(x, indices))


@rule(aten.index_put.default, aten._index_put_impl)
def index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool, *_: Any) -> Tensor:
    if only := _only_mask(indices):
        dim, mask = only
        if not _is_constant(mask) or math.prod(values.shape[: dim + mask.dim() - x.dim() or None]) == 1:
            return selection.assigned(x, dim, mask, values, accumulate)
    indices = _integer_indices(x, indices)
    for size, wanted in zip(reversed(values.shape), reversed(_indexed_shape(x, indices)), strict=False):
        if not holds(_broadcast(size, wanted) == wanted):
            raise RuntimeError(
                f"values of shape {list(values.shape)} do not fit the elements that are indexed"
            )
    return _like(aten.index_put.default, x.shape, x, indices, values.to(x.dtype), accumulate)


def _indexed_shape(x: Tensor, indices: list[Any]) -> list[Any]:
    """PyTorch 2.13 traces `index_put` without relating the dynamic sizes of its operands."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    block: list[Any] = []
    for shape in (indices[dim].shape for dim in dims):
        block = [*starmap(_broadcast, zip_longest(shape[::-1], block[::-1], fillvalue=1))][::-1]
    others = [size for dim, size in enumerate(x.shape) if dim not in dims]
    place = dims[0] if dims and dims[-1] - dims[0] < len(dims) else 0
    return [*others[:place], *block, *others[place:]]


def _broadcast(size: Any, other: Any) -> Any:
    """Dynamic sizes must be equal, unless the example broadcasts one of them. That one is then fixed at 1."""
    if is_known(size == 1) or is_known(other == 1):
        return other if is_known(size == 1) else size
    if not (depends_on_data(size) or depends_on_data(other)):
        example = tracer().recorder.sizes.example
        for one, rest in ((size, other), (other, size)):
            if example(one) == 1 != example(rest) and holds(one == 1):
                return rest
    if not holds(size == other):
        raise RuntimeError(f"sizes {size} and {other} cannot be broadcast")
    return other


@rule(aten.embedding)
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    if weight.dim() != 2 or indices.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("embedding takes a 2-D weight and i32 or i64 indices")
    return _like(aten.embedding.default, [*indices.shape, weight.shape[1]], weight, indices)


@rule(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.dim() == 0:
        return index_select(x.view(1), 0, index).view(())
    dim, index = wrap_dim(dim, x.dim()), index.flatten()
    return _like(aten.index_select.default, resized(x.shape, dim, index.shape[0]), x, dim, index)


@rule(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    if is_known(index.numel() == 0):
        return x.new_zeros(index.shape)
    if x.dim() == 0 or index.dim() == 0:
        return torch.atleast_1d(x).gather(0, torch.atleast_1d(index)).view(index.shape)
    return tracer().emit(aten.gather.default, x, wrap_dim(dim, x.dim()), index)


def _scattered(op: Any, x: Tensor, dim: int, index: Tensor, source: Any, *rest: Any) -> Tensor:
    if is_known(index.numel() == 0):
        return x
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    flat, index, source = (torch.atleast_1d(part) for part in (x, index, source))
    dim = wrap_dim(dim, flat.dim())
    for axis, size in enumerate(index.shape):
        source = source.narrow(axis, 0, size)
        if axis != dim and size > flat.shape[axis]:
            raise RuntimeError(f"an index of shape {list(index.shape)} does not fit {list(x.shape)}")
    return _like(op, flat.shape, flat, dim, index, source, *rest).view(x.shape)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    if reduce is None:
        return _scattered(aten.scatter.src, x, dim, index, source)
    return scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod", include_self=True)


rule(aten.scatter_add.default)(lambda *args: _scattered(aten.scatter_add.default, *args))


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Any, how: str, *, include_self: bool
) -> Tensor:
    if not include_self:
        neutral = {"prod": 1, "amax": lowest(x.dtype), "amin": highest(x.dtype)}.get(how, 0)
        x = scatter(x, dim, index, neutral)
    if how not in ("sum", "mean"):
        return _scattered(aten.scatter_reduce.two, x, dim, index, source, how)
    total = _scattered(aten.scatter_add.default, x, dim, index, source)
    if how == "sum":
        return total
    start = torch.full_like(x, include_self, dtype=torch.int32)
    count = _scattered(aten.scatter_add.default, start, dim, index, 1).clamp(min=1)
    return torch.div(total, count, rounding_mode=None if x.is_floating_point() else "floor").to(x.dtype)


def _spread(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """A 1-D `index` along `dim`, repeated as `scatter` wants it."""
    return along(index.flatten(), dim, like.dim()).expand(like.shape) if like.dim() else index.view(())


@rule(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool
) -> Tensor:
    others = [resized(part.shape, wrap_dim(dim, x.dim())) for part in (x, source) if x.dim() and part.dim()]
    if others[1:] and not all(holds(a == b) for a, b in zip(*others, strict=True)):
        raise RuntimeError(f"a source of shape {list(source.shape)} does not fit {list(x.shape)}")
    return scatter_reduce(x, dim, _spread(index, dim, source), source, how, include_self=include_self)


def _row_update(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    rows, index = torch.atleast_1d(x), index.flatten()
    dim = wrap_dim(dim, rows.dim())
    index = torch.where(index < 0, index - rows.shape[dim], index)
    return aten.index_put(rows, [*[None] * dim, index], torch.atleast_1d(source), accumulate).view(x.shape)


@rule(aten.index_add.default, because=_WRAPS)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    return _row_update(x, dim, index, source if alpha == 1 else source * alpha, accumulate=True)


rule(aten.index_copy.default, because=_WRAPS)(
    lambda x, dim, index, source: _row_update(x, dim, index, source, False)
)


@rule(
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    because="it goes through index_copy, which rejects the negative indices that eager accepts",
)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    value = value if isinstance(value, Tensor) else x.new_full((), value)
    return aten.index_put(
        torch.atleast_1d(x), [*[None] * wrap_dim(dim, x.dim()), index.flatten()], value
    ).view(x.shape)


rule(aten.take, because="it reads a 0-d index as a Python number")(
    lambda x, index: aten.index(x.flatten(), [index]) if index.numel() else x.new_zeros(index.shape)
)


@rule(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return aten.index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).view(x.shape)


@rule(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if is_known(x.numel() == 0):
        return x
    taken = (mask.flatten().cumsum(0) - 1).clamp(min=0).view(x.shape)
    source = source.flatten()
    if not is_known(source.shape[0] > 0):
        aten._assert_async(mask.sum() <= source.shape[0], "masked_scatter: the source has too few elements")
        source = aten.constant_pad_nd(source, [0, 1])
    return torch.where(mask, source[taken], x)


@rule(aten.one_hot, because="it checks the classes in two reductions")
def one_hot(x: Tensor, classes: int) -> Tensor:
    if is_known(classes < 0):
        aten._assert_async(
            torch.full((), x.numel()) > 0, "one_hot: an empty tensor does not tell its classes"
        )
        classes = selection.class_count(x)
    aten._assert_async(((x >= 0) & (x < classes)).all(), "one_hot: a class is negative or too large")
    return (x.unsqueeze(-1) == torch.arange(classes)).long()


@rule(aten.searchsorted)
def searchsorted(
    ordered: Tensor, values: Any, *, out_int32: bool, right: bool, side: Any, sorter: Any
) -> Tensor:
    values = values if isinstance(values, Tensor) else torch.full((), values)
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    flat = values.flatten() if ordered.dim() == 1 else values
    dtype = torch.result_type(ordered, values)
    ordered, flat, length = ordered.to(dtype), flat.to(dtype), ordered.shape[-1]
    found = torch.zeros_like(flat, dtype=torch.int64)

    def advanced(found: Tensor, step: Any) -> Tensor:
        probe = found + step
        pivot = gather_clamped(ordered, -1, probe - 1)
        after = ~(pivot > flat) if right or side == "right" else ~(pivot >= flat)
        return torch.where(after & (probe <= length), probe, found)

    if isinstance(length, int):
        for level in reversed(range(length.bit_length())):
            found = advanced(found, 2**level)
    else:
        powers = torch.ones((), dtype=torch.int64) << torch.arange(31)
        first = torch.where(powers <= length, powers, 0).amax()
        found, _ = flow.while_loop(lambda c: c[1] > 0, lambda c: [advanced(*c), c[1] >> 1], [found, first])
    return found.view(values.shape).to(torch.int32 if out_int32 else torch.int64)


@rule(aten.bucketize, because="it branches on the value of a number or a 0-d tensor")
def bucketize(values: Any, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, values, out_int32=out_int32, right=right, side=None, sorter=None)


@rule(aten.isin.Tensor_Tensor, because="a NaN among the members misleads its search")
def isin(x: Tensor, members: Tensor, *, assume_unique: bool, invert: bool) -> Tensor:
    members = members.flatten()
    if not isinstance(members.shape[0], int) or members.shape[0] <= _MOST_COMPARED_MEMBERS:
        found = (x.unsqueeze(-1) == members).any(-1)
    else:
        ordered = members.to(common_dtype(x.flatten(), members)).sort().values
        keys = torch.where(ordered.isnan(), torch.inf, ordered) if ordered.is_floating_point() else ordered
        found = gather_clamped(ordered, 0, torch.searchsorted(keys, x).flatten()).view(x.shape) == x
    return ~found if invert else found


@rule(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: Any, fill_value: int) -> Tensor:
    if x.dim() == 0 or is_known(x.numel() == 0):
        return torch.full((size, x.dim()), fill_value)
    flat = selection.edges_passed((x != 0).flatten().cumsum(0), size)
    places = [flat // math.prod(x.shape[dim + 1 :]) % x.shape[dim] for dim in range(x.dim())]
    return torch.where((flat < x.numel()).unsqueeze(1), torch.stack(places, 1), fill_value)
