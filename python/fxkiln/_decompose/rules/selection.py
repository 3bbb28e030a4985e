"""Operations whose result has a size that depends on tensor values, and writes through masks."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._base.primitives import POINTWISE
from .. import flow
from ..registry import Refusal, rule
from ..state import leaves, tracer
from .common import aten, is_known, pad_dim, wrap_dim
from .views import leading

_COMPARED_DEPTH = 4
_REARRANGING = {
    aten.view.default,
    aten.select.int,
    aten.expand.default,
    aten.unsqueeze.default,
    aten.full.default,
}
_MAY_FAIL_ON_INTEGERS = ("div", "remainder", "fmod", "pow")
_MOST_UNROLLED_KEYS = 4


def _identity(value: Any, depth: int = _COMPARED_DEPTH) -> Hashable:
    """Equal for masks that are written out twice, as in `y[x > 0] = x[x > 0]`."""
    if not isinstance(value, fx.Node):
        return repr(value)
    if not depth or not (str(value.target) in POINTWISE or value.target in _REARRANGING):
        return value
    operands = leaves([value.args, list(value.kwargs.items())])
    return value.target, tuple(_identity(operand, depth - 1) for operand in operands)


def _key(mask: Tensor) -> Hashable:
    return _identity(tracer().recorder.read(mask))


def chosen(mask: Tensor) -> Tensor:
    """The flat positions at which `mask` is not zero, in order."""

    def find() -> Tensor:
        flags = mask.bool().flatten()
        length = flags.shape[0]
        dtype = torch.int32 if is_known(length < 2**31) else torch.int64
        places, before = torch.arange(length, dtype=dtype), flags.cumsum(0, dtype=dtype) - flags.to(dtype)
        # The others fill the end, so no two meet, and all this can run before the count is known.
        order = torch.zeros_like(places).scatter(
            0, torch.where(flags, before, length - 1 - places + before).long(), places
        )
        return leading(order, tracer().scalars.size(flags.sum(), most=length)).long()

    return tracer().scalars.shared(_key(mask), find)


def coordinates(mask: Tensor) -> list[Tensor]:
    flat, found = chosen(mask), list[Tensor]()
    for size in reversed(mask.shape[1:]):
        divisor = torch.sym_max(size, 1)
        flat, found = flat // divisor, [flat % divisor, *found]
    return [flat, *found][: mask.dim()]


@rule(aten.nonzero.default)
def nonzero(x: Tensor) -> Tensor:
    return torch.stack(coordinates(x), 1) if x.dim() else chosen(x).unsqueeze(1)[:, :0]


def require_fit(x: Tensor, dim: int, mask: Tensor) -> None:
    covered = x.shape[dim : dim + mask.dim()]
    if len(covered) != mask.dim():
        raise IndexError(f"a mask of shape {list(mask.shape)} has too many dimensions for {list(x.shape)}")
    for size, wanted in zip(mask.shape, covered, strict=True):
        torch._check_index(
            size == wanted, lambda: f"a mask of shape {list(mask.shape)} does not fit {list(x.shape)}"
        )


def selected(x: Tensor, dim: int, mask: Tensor) -> Tensor:
    """`x[:, mask]`, where the mask begins at `dim`."""
    require_fit(x, dim, mask)
    rows = x.reshape(*x.shape[:dim], mask.numel(), *x.shape[dim + mask.dim() :])
    result, recorder = rows.index_select(dim, chosen(mask)), tracer().recorder
    recorder.read(result).meta["selection"] = (_key(mask), dim, x.dim()), recorder.read(x)
    return result


rule(aten.masked_select.default)(lambda x, mask: selected(*_spread(x, mask)))


def _spread(x: Tensor, mask: Tensor) -> tuple[Tensor, int, Tensor]:
    x, mask = torch.broadcast_tensors(x, mask)
    return x, 0, mask


class _NeedsTheCount(Exception):
    pass


def _before_selection(values: Tensor, selection: Hashable, inner: int) -> Tensor:
    """For `values` that are a pointwise function of such selections: that function of what they are from."""
    recorder, done = tracer().recorder, dict[Any, Tensor]()

    def tensor_of(node: fx.Node) -> Tensor:
        dtype, shape = node.meta["results"]
        return recorder.bind(recorder.blank(shape, dtype), node)

    def whole(node: fx.Node) -> Tensor:
        if node in done:
            return done[node]
        if not isinstance(results := node.meta.get("results"), tuple):
            raise _NeedsTheCount
        if node.meta.get("selection", [None])[0] == selection:
            return tensor_of(node.meta["selection"][1])
        if len(results[1]) <= inner:
            return tensor_of(node)
        name = str(node.target)
        if name not in POINTWISE or (
            name.split(".")[1] in _MAY_FAIL_ON_INTEGERS and not results[0].is_floating_point
        ):
            raise _NeedsTheCount
        args, kwargs = fx.map_arg((node.args, node.kwargs), whole)
        return done.setdefault(node, node.target(*args, **kwargs))  # type: ignore[operator]

    return whole(recorder.read(values))


def assigned(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`x` after `x[:, mask] = values`. No size has to be read for it."""
    require_fit(x, dim, mask)
    inner = x.dim() - dim - mask.dim()
    while values.dim() > inner and is_known(values.shape[0] == 1):
        values = values[0]
    if values.dim() > inner:
        try:
            values = _before_selection(values, (_key(mask), dim, x.dim()), inner)
        except _NeedsTheCount:
            values = _dealt(values, mask, inner)
    values = values.to(x.dtype).expand(x.shape) if values.dim() else values.to(x.dtype)
    return torch.where(mask.bool().view(*mask.shape, *[1] * inner), x + values if accumulate else values, x)


def _dealt(values: Tensor, mask: Tensor, inner: int) -> Tensor:
    """Each row of `values` at the place in `mask` that takes it."""
    axis, flags = values.dim() - inner - 1, mask.bool().flatten()
    rows = torch.full((), values.shape[axis])
    aten._assert_async(
        (flags.sum() == rows) | (rows == 1), "a mask selects another number of elements than it is given"
    )
    places = torch.minimum(flags.cumsum(0), rows).sub(1).clamp(min=0)
    values = values if is_known(values.shape[axis] > 0) else pad_dim(values, axis, 0, 1)
    return values.index_select(axis, places).view(
        *values.shape[:axis], *mask.shape, *values.shape[axis + 1 :]
    )


def _row_order(rows: Tensor) -> Tensor:
    """Lexicographic, by one stable sort for each column."""
    keys = rows.to(torch.uint8) if rows.dtype == torch.bool else rows

    def by_column(order: Sequence[Tensor], column: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [order[0][column[0][order[0]].sort(stable=True).indices]], []

    if is_known(keys.shape[1] == 1):
        return keys[:, 0].sort(stable=True).indices
    start = [torch.arange(keys.shape[0])]
    return flow.scan(by_column, start, [keys.t().flip(0)], _MOST_UNROLLED_KEYS)[0][0]


def _distinct(x: Tensor, dim: int | None, is_consecutive: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct slices, which of them each of `x` is, and how many there are of each."""
    slices = x.flatten() if dim is None else x.movedim(wrap_dim(dim, x.dim()), 0)
    length, places = slices.shape[0], torch.arange(slices.shape[0])
    rows = slices.reshape(length, math.prod(slices.shape[1:]))
    order = places if is_consecutive else _row_order(rows)
    differs = (rows[order] != rows[order[(places - 1).clamp(min=0)]]).any(1)
    starts = chosen(is_first := differs | (places == 0))
    inverse = torch.zeros_like(places).scatter(0, order, is_first.cumsum(0) - 1)
    ends = pad_dim(starts, 0, 0, 1, length)[torch.arange(starts.shape[0]) + 1]
    values = slices[order[starts]]
    if dim is None:
        return values, inverse.view(x.shape), ends - starts
    return values.movedim(0, dim), inverse, ends - starts


def _as_asked(found: Sequence[Tensor], *wanted: bool) -> tuple[Tensor, ...]:
    extras = (part if flag else part.new_zeros(0) for part, flag in zip(found[1:], wanted, strict=False))
    return found[0], *extras


rule(aten._unique.default)(lambda x, _, inverse: _as_asked(_distinct(x, None, False), inverse))
rule(aten._unique2.default)(lambda x, _, *wanted: _as_asked(_distinct(x, None, False), *wanted))
rule(aten.unique_dim.default)(lambda x, dim, *_: _distinct(x, dim, False))
rule(aten.unique_dim_consecutive.default)(lambda x, dim, *_: _distinct(x, dim, True))


@rule(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> tuple[Tensor, ...]:
    found = _distinct(x, dim, True)
    return _as_asked(found, inverse, counts) if dim is None else found


def class_count(classes: Tensor, least: Any = 0) -> Any:
    """One more than the largest."""
    count = (pad_dim(classes.flatten().long(), 0, 0, 1, -1).amax() + 1).clamp(min=least)
    known = least if isinstance(least, int) else 0
    return tracer().scalars.size(count, least=known, example=known or None)


@rule(aten.bincount.default)
def bincount(x: Tensor, weights: Tensor | None, least: Any) -> Tensor:
    if (
        x.dim() != 1
        or x.is_floating_point()
        or least < 0
        or (weights is not None and weights.shape != x.shape)
    ):
        raise RuntimeError("bincount takes a vector of integers, weights of its shape, and a length from 0")
    aten._assert_async((x >= 0).all(), "bincount: a value is negative")
    amounts = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    amounts = amounts if weights is None or weights.dtype == torch.float32 else amounts.double()
    return amounts.new_zeros(class_count(x, least)).scatter_add(0, x.long(), amounts)


def edges_passed(edges: Tensor, length: Any) -> Tensor:
    """For each position below `length`, how many of `edges` are at or before it."""
    marks = torch.zeros(length + 1, dtype=torch.int32)
    marks = marks.scatter_add(0, edges.long().clamp(0, length), torch.ones_like(edges, dtype=torch.int32))
    return leading(marks, length).cumsum(0)


@rule(aten.repeat_interleave.Tensor)
def repeat_interleave(counts: Tensor, *, output_size: Any) -> Tensor:
    aten._assert_async((counts >= 0).all(), "repeat_interleave: a count is negative")
    if output_size is None:
        example = 2 * tracer().recorder.sizes.example(counts.shape[0])
        output_size = tracer().scalars.shared(
            ("total", _key(counts)), lambda: tracer().scalars.size(counts.sum(), example=example)
        )
    else:
        aten._assert_async(counts.sum() == output_size, "repeat_interleave: wrong output_size")
    return edges_passed(counts.cumsum(0), output_size).to(counts.dtype)


@rule(aten.tensor_split.tensor_indices_or_sections, because="it demands ascending, positive places")
def tensor_split(x: Tensor, places: Tensor, dim: int) -> Any:
    if places.dim():
        edges = [0, *(place.item() for place in places.unbind()), x.shape[dim]]
        return [aten.slice(x, dim, start, end) for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    if not isinstance(sections := places.item(), int):
        raise Refusal("the number of its results depends on tensor values")
    return list(x.tensor_split(sections, dim))
