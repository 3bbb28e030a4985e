"""Reductions, scans and sorting, with explicit dimensions and no dtype arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from ..scalars import depends_on_data
from ..state import tracer
from .common import aten, gather_clamped, highest, is_known, lowest, pad_dim, positions, widened, wrap_dim

_MOST_ROUNDS, _LONGEST_IN_ROUNDS = 8, 2048
_OVERFLOWS = "its variance overflows or underflows where the deviation does not"


def all_dims(x: Tensor, dims: Any) -> list[int]:
    """The dimensions that a reduction's `dim` argument names; none or an empty list means all."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return sorted(wrap_dim(dim, x.dim()) for dim in dims)


def _reduce(op: Any, x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    return tracer().emit(op, x, all_dims(x, dims), keepdim) if x.dim() else x


def _accumulating(x: Tensor, dtype: Any) -> Tensor:
    return x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))


def _in_own_dtype(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Sums and products of narrow integers come back as i64 unless the result is cast."""
    return function(_accumulating(x, None)).to(x.dtype)


@rule(aten.sum.dim_IntList)
def sum_(x: Tensor, dims: Any, keepdim: bool, *, dtype: Any) -> Tensor:
    return _in_own_dtype(_accumulating(x, dtype), lambda x: _reduce(aten.sum.dim_IntList, x, dims, keepdim))


@rule(aten.mean.dim)
def mean(x: Tensor, dims: Any, keepdim: bool, *, dtype: Any) -> Tensor:
    return _reduce(aten.mean.dim, x.to(dtype or x.dtype), dims, keepdim)


@rule(aten.prod.default, aten.prod.dim_int, because="it reduces one dimension at a time")
def prod(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any) -> Tensor:
    x = _accumulating(x, dtype)
    if dim is None or x.dim() == 0:
        x, dim, keepdim = x.flatten(), 0, False
    return _in_own_dtype(x, lambda x: tracer().emit(aten.prod.dim_int, x, wrap_dim(dim, x.dim()), keepdim))


def _extreme(op: Any, x: Tensor, dims: Any, keepdim: bool) -> Tensor:
    """An axis whose size comes from data is checked where it is reduced, which may be in a branch."""
    axes, is_position = all_dims(x, dims), op in (aten.argmax.default, aten.argmin.default)
    arguments = (x, axes[0] if is_position else axes, keepdim)
    if not depends_on_data(length := math.prod(x.shape[axis] for axis in axes)):
        return tracer().emit(op, *arguments)
    aten._assert_async(torch.full((), length > 0), "an empty tensor has no largest or smallest element")
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    result = tracer().recorder.blank(shape, torch.int64 if is_position else x.dtype)
    return tracer().recorder.record(op, arguments, {}, result)


rule(aten.amax)(lambda x, dims, keepdim: _extreme(aten.amax.default, x, dims, keepdim) if x.dim() else x)
rule(aten.amin)(lambda x, dims, keepdim: _extreme(aten.amin.default, x, dims, keepdim) if x.dim() else x)
rule(aten.max.default)(lambda x: x.amax())
rule(aten.min.default)(lambda x: x.amin())
rule(aten.max.dim)(lambda x, dim, keepdim: (x.amax(dim, keepdim), _number(x).argmax(dim, keepdim)))
rule(aten.min.dim)(lambda x, dim, keepdim: (x.amin(dim, keepdim), _number(x).argmin(dim, keepdim)))


def _number(x: Tensor) -> Tensor:
    return x.to(torch.uint8) if x.dtype == torch.bool else x


def _position_of_extreme(op: Any) -> None:
    @rule(op)
    def position(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
        if dim is None or x.dim() == 0:
            return _extreme(op, x.flatten(), 0, False).view([1] * x.dim() if keepdim else [])
        return _extreme(op, x, dim, keepdim)


_position_of_extreme(aten.argmax.default)
_position_of_extreme(aten.argmin.default)


@rule(aten.any.default, aten.any.dim, aten.any.dims, because="it counts in i64")
def any_(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    found = x.bool()
    if dims is None or dims != []:
        found = found.to(torch.int32).sum(all_dims(x, dims), keepdim, dtype=torch.int32) != 0
    return found.to(torch.uint8) if x.dtype == torch.uint8 else found


rule(aten._is_all_true)(lambda x: x.all())


@rule(aten.var_mean.correction)
def var_mean(x: Tensor, dims: Any, *, correction: Any, keepdim: bool) -> Any:
    if x.dim() == 0:
        return var_mean(x.view(1), None, correction=correction, keepdim=False)
    correction = 1 if correction is None else correction
    dims = all_dims(x, dims)
    shape = [1 if d in dims else size for d, size in enumerate(x.shape) if keepdim or d not in dims]
    recorder = tracer().recorder
    results = (recorder.blank(shape, x.dtype), recorder.blank(shape, x.dtype))
    return recorder.record(
        aten.var_mean.correction, (x, dims), {"correction": correction, "keepdim": keepdim}, results
    )


@rule(aten.std_mean.correction, because=_OVERFLOWS)
def std_mean(x: Tensor, dims: Any, *, correction: Any, keepdim: bool) -> Any:
    """Eager keeps the variance in f64, so values whose squares would leave f32's range are scaled."""
    if x.dtype not in (torch.float32, torch.bfloat16) or is_known(x.numel() == 0) or x.dim() == 0:
        return NotImplemented
    if depends_on_data(x.numel()):  # It may be empty.
        return NotImplemented
    largest = widened(x).abs().amax(all_dims(x, dims), keepdim=True)
    scale = torch.where(largest > 2.0**45, 2.0**-80, torch.where(largest < 2.0**-35, 2.0**80, 1.0))
    variance, mean = torch.var_mean(widened(x) * scale, dims, correction=correction, keepdim=keepdim)
    scale = scale.view(mean.shape)
    return (variance.sqrt() / scale).to(x.dtype), (mean / scale).to(x.dtype)


@rule(aten.std.correction, because=_OVERFLOWS)
def std(x: Tensor, dims: Any, **options: Any) -> Any:
    both = std_mean(x, dims, **options)
    return both if both is NotImplemented else both[0]


def _row_wise(op: Any, x: Tensor, dim: int, *rest: Any) -> Tensor:
    if x.dim() == 0:
        return _row_wise(op, x.view(1), 0, *rest).view(())
    result = tracer().recorder.blank(x.shape, x.dtype)
    return tracer().recorder.record(op, (x, wrap_dim(dim, x.dim()), *rest), {}, result)


@rule(aten._softmax)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _row_wise(aten._softmax.default, x.float() if half_to_float else x, dim, False)


@rule(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, dtype: Any) -> Tensor:
    return _row_wise(aten._safe_softmax.default, x.to(dtype or x.dtype), dim)


@rule(aten._softmax_backward_data, because="it subtracts two products, which may both be infinite")
def softmax_backward(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
    grad, output = widened(grad), widened(output)
    return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(input_dtype)


def _scan(op: Any) -> None:
    @rule(op)
    def scan(x: Tensor, dim: int, *, dtype: Any) -> Tensor:
        return _in_own_dtype(_accumulating(x, dtype), lambda x: _row_wise(op, x, dim))


_scan(aten.cumsum.default)
_scan(aten.cumprod.default)


@rule(aten.logcumsumexp.default, aten._logcumsumexp)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    if not x.is_floating_point():
        raise RuntimeError(f"logcumsumexp takes floats, not {x.dtype}")
    return _row_wise(aten.logcumsumexp.default, x, dim)


def _running_extreme(op: Any) -> None:
    @rule(op)
    def running(x: Tensor, dim: int) -> Any:
        if x.dim() == 0:
            return x, torch.zeros((), dtype=torch.int64)
        results = tuple(tracer().recorder.blank(x.shape, dtype) for dtype in (x.dtype, torch.int64))
        return tracer().recorder.record(op, (x, wrap_dim(dim, x.dim())), {}, results)


_running_extreme(aten.cummax.default)
_running_extreme(aten.cummin.default)


@rule(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    if x.dim() == 0 or is_known(x.numel() == 0):
        return x, torch.zeros_like(x, dtype=torch.int64)
    return tracer().emit(aten.sort.stable, x, stable=True, dim=wrap_dim(dim, x.dim()), descending=descending)


@rule(aten.topk)
def topk(x: Tensor, k: Any, dim: int, largest: bool, is_sorted: bool) -> Any:
    if x.dim() and largest and is_known(k == 1):
        return tuple(x.max(dim, keepdim=True))
    if x.dim() and x.dtype.itemsize <= 4 and isinstance(k, int) and 0 < k <= _MOST_ROUNDS:
        length = x.shape[dim]
        if is_known(length >= k) and not is_known(length > _LONGEST_IN_ROUNDS):
            places = _best_in_rounds(x, k, dim, largest)
            return gather_clamped(x, dim, places), places
    if (
        x.dim()
        and isinstance(k, int)
        and isinstance(x.shape[dim], int)
        and x.shape[dim] > 16 * max(k, 16)
        and k
    ):
        finalists, places = _best_groups(x.movedim(dim, -1), k, largest)
        values, chosen = (part[..., :k] for part in sort(finalists, -1, largest))
        return values.movedim(-1, dim), places.gather(-1, chosen).movedim(-1, dim)
    return tuple(part.narrow(dim, 0, k) if x.dim() else part for part in sort(x, dim, largest))


def _best_in_rounds(x: Tensor, k: int, dim: int, largest: bool) -> Tensor:
    """Their places. Each round finds the greatest key below the last one, and a key holds its place."""
    if x.is_floating_point():
        bits = x.float().view(torch.int32)
        ranks = torch.where(x.isnan(), 2**31 - 1, torch.where(bits < 0, -(bits & 2**31 - 1), bits)).long()
    else:
        ranks = x.long() - (2**31 if x.dtype == torch.uint32 else 0)
    keys = (ranks if largest else ~ranks) << 32 | 2**31 - 1 - positions(x, dim)
    best = [keys.amax(dim, keepdim=True)]
    while len(best) < k:
        best.append(torch.where(keys < best[-1], keys, lowest(torch.int64)).amax(dim, keepdim=True))
    return ~torch.cat(best, dim) & 2**31 - 1


def _best_groups(x: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The elements and places of the `k` groups with the best leaders, which hold the best `k` of all."""
    width = 2 ** ((x.shape[-1] // k).bit_length() // 2)
    last = lowest(x.dtype) if largest else math.nan if x.is_floating_point() else highest(x.dtype)
    groups = pad_dim(x, -1, 0, -x.shape[-1] % width, last).unflatten(-1, (-1, width))
    if largest:
        leaders = groups.amax(-1)
    elif x.is_floating_point():  # A NaN counts as larger than any number.
        least = torch.where(groups.isnan(), math.inf, groups).amin(-1)
        leaders = torch.where(groups.isnan().all(-1), math.nan, least)
    else:
        leaders = groups.amin(-1)
    # In their old order, the padding stays behind all that equals it.
    chosen = sort(sort(leaders, -1, largest)[1][..., :k])[0].unsqueeze(-1)
    finalists = groups.gather(-2, chosen.expand(*chosen.shape[:-1], width))
    return finalists.flatten(-2), (chosen * width + positions(finalists, -1)).flatten(-2)


def _ranked(x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """The value and index at the place in sorted order that `rank` picks from the sorted values."""
    if x.dim() == 0:
        return sort(x)
    ordered = sort(x, dim)
    picked = [part.gather(dim, rank(ordered[0])) for part in ordered]
    return tuple(part if keepdim else part.squeeze(dim) for part in picked)


@rule(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Any, dim: int, keepdim: bool) -> Any:
    parts = [part.narrow(dim, k - 1, 1) if x.dim() else part for part in sort(x, dim)]
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


def _median(packet: Any, ignores_nan: bool) -> None:
    @rule(packet.dim)
    def along_dim(x: Tensor, dim: int, keepdim: bool) -> Any:
        def middle(ordered: Tensor) -> Tensor:
            numbers = (~ordered.isnan()).sum(dim, keepdim=True)  # NaN sorts last.
            place = (numbers - 1).clamp(min=0) // 2
            return place if ignores_nan else torch.where(numbers < x.shape[dim], numbers, place)

        return _ranked(x, dim, keepdim, middle)

    @rule(packet.default)
    def overall(x: Tensor) -> Tensor:
        return x.new_full((), math.nan) if is_known(x.numel() == 0) else along_dim(x.flatten(), 0, False)[0]


_median(aten.median, ignores_nan=False)
_median(aten.nanmedian, ignores_nan=True)


@rule(aten.hash_tensor.default)
def hash_tensor(x: Tensor, dim: Any, *, keepdim: bool, mode: int) -> Tensor:
    """The exclusive or of the elements' bits at 64 bits each, which is the parity of each bit's sum."""
    words, bits = x.double().view(torch.int64) if x.is_floating_point() else x.long(), torch.arange(64)
    axes = [wrap_dim(axis, x.dim()) for axis in dim or range(x.dim())] if x.dim() else []
    counts = (words.unsqueeze(-1) >> bits) & 1
    counts = counts.sum(axes, keepdim=keepdim) if axes else counts
    return ((counts & 1) << bits).sum(-1).view(torch.uint64)
