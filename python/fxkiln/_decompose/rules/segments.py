"""Reductions over groups of elements that tensor values choose: bags, segments, bins and equal values."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._graph.own_primitives import REDUCE_SEGMENTS
from ..registry import Refusal, rule
from ..state import tracer
from .common import aten, gather_clamped, holds, is_known, pad_dim, positions, resized, widened, wrap_dim
from .selection import edges_passed

_SUM, _MEAN, _MAX = range(3)
_COMBINE: dict[str, Any] = {"add": torch.add, "mul": torch.mul, "max": torch.maximum, "min": torch.minimum}


def _reduced(rows: Tensor, starts: Tensor, stops: Tensor, reduction: str) -> Tensor:
    result = tracer().recorder.blank([starts.shape[0], rows.shape[1]], rows.dtype)
    return tracer().recorder.record(REDUCE_SEGMENTS, (rows, starts, stops, reduction), {}, result)


@rule(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_index: int,
) -> tuple[Tensor, ...]:
    """The sums, and what the backward pass needs: each index's bag, the bags' sizes and the winners."""
    bags, count = offsets.shape[0] - include_last_offset, indices.shape[0]
    starts = offsets[:bags].long()
    stops = torch.where(positions(starts, 0) == bags - 1, count, pad_dim(starts, 0, 0, 1)[1:])
    in_order = (starts <= stops) & ((positions(starts, 0) > 0) | (starts == 0))
    aten._assert_async(
        in_order.all(), "embedding_bag: the offsets must rise from 0 to at most the indices' count"
    )
    bag = edges_passed(starts, count) - 1
    counted = (indices != padding_index).unsqueeze(1)
    sizes = stops - starts if padding_index < 0 else _reduced(counted.long(), starts, stops, "add")[:, 0]
    rows, winners = widened(aten.embedding(weight, indices)), sizes
    if mode == _MAX:
        rows = rows if padding_index < 0 else torch.where(counted, rows, -math.inf)
        result = _reduced(rows, starts, stops, "max")
        is_best = rows == gather_clamped(result, 0, bag.unsqueeze(1).expand(rows.shape))
        first = _reduced(torch.where(is_best, positions(rows, 0), count), starts, stops, "min")
        winners = gather_clamped(pad_dim(indices, 0, 0, 1), 0, first.flatten()).view(first.shape)
        result = torch.where(sizes.unsqueeze(1) == 0, 0.0, result)
    else:
        if include_last_offset and padding_index < 0 and weight.dtype != torch.float64:
            # Only eager's fast path stops at the last offset. The others add the rest to the last bag.
            stops = torch.minimum(stops, offsets[-1])
        rows = rows if sample_weights is None else rows * widened(sample_weights).unsqueeze(1)
        result = _reduced(
            rows if padding_index < 0 else torch.where(counted, rows, 0.0), starts, stops, "add"
        )
        result = result / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else result
    return result.to(weight.dtype), *(part.to(indices.dtype) for part in (bag, sizes, winners))


def _gradient_of_each_index(grad: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """That of its bag. Eager's fast path leaves no record of the bags, so they are found again."""
    bag = edges_passed(offsets[: grad.shape[0]], indices.shape[0]) - 1
    return gather_clamped(grad, 0, bag.unsqueeze(1).expand(-1, grad.shape[1]))


@rule(aten._embedding_bag_backward)
def embedding_bag_backward(
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: Tensor,
    sizes: Tensor,
    winners: Tensor,
    count: Any,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    padding_index: int,
) -> Tensor:
    if sparse or scale_grad_by_freq:
        raise Refusal("its gradient is sparse, or scaled by frequency")
    shares, sizes = widened(grad), sizes[: grad.shape[0]].unsqueeze(1)
    if mode == _MAX:
        places, shares = torch.where(sizes == 0, 0, winners.long()), torch.where(sizes == 0, 0.0, shares)
        return shares.new_zeros(count, grad.shape[1]).scatter_add(0, places, shares).to(grad.dtype)
    rows = _gradient_of_each_index(shares / sizes.clamp(min=1) if mode == _MEAN else shares, indices, offsets)
    rows = rows if sample_weights is None else rows * widened(sample_weights).unsqueeze(1)
    table: Tensor = aten.embedding_dense_backward(rows, indices, count, padding_index, False)
    return table.to(grad.dtype)


@rule(aten._embedding_bag_per_sample_weights_backward)
def sample_weights_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, _: Tensor, mode: int, padding_index: int
) -> Tensor:
    terms = _gradient_of_each_index(widened(grad), indices, offsets) * widened(
        aten.embedding(weight, indices)
    )
    return torch.where(indices == padding_index, 0.0, terms.sum(1)).to(grad.dtype)


@rule(aten.embedding_renorm)
def embedding_renorm(weight: Tensor, indices: Tensor, largest: float, power: float) -> Tensor:
    rows = widened(weight[indices.flatten()])
    norms = torch.linalg.vector_norm(rows, power, 1, keepdim=True)
    scaled = torch.where(norms > largest, rows * (largest / (norms + 1e-7)), rows)
    return weight.index_put((indices.flatten(),), scaled.to(weight.dtype))


@rule(aten.segment_reduce)
def segment_reduce(
    x: Tensor, how: str, *, lengths: Any, indices: Any, offsets: Any, axis: int, unsafe: bool, initial: Any
) -> Tensor:
    axis = wrap_dim(axis, x.dim())
    if offsets is None:
        offsets = aten.constant_pad_nd(lengths.cumsum(-1), [1, 0])
        if not unsafe:
            fits = (lengths >= 0).all() & (offsets[..., -1] == x.shape[axis]).all()
            aten._assert_async(fits, "segment_reduce: the lengths do not add up to the size of the axis")
    if not all(holds(a == b) for a, b in zip(offsets.shape[:-1], x.shape[:axis], strict=True)):
        raise RuntimeError(f"segments of shape {list(offsets.shape)} do not fit {list(x.shape)}")
    count, inner, length = offsets.shape[-1] - 1, [1] * (x.dim() - 1 - axis), x.shape[axis]
    lines = math.prod(x.shape[:axis])
    edges = (
        offsets.long().clamp(0, length).reshape(lines, count + 1) + torch.arange(lines).unsqueeze(1) * length
    )
    rows = widened(x).reshape(lines * length, math.prod(x.shape[axis + 1 :]))
    reduction = {"sum": "add", "mean": "add", "prod": "mul"}.get(how, how)
    if reduction not in _COMBINE:
        raise RuntimeError(f"segment_reduce has no reduction {how!r}")
    result = _reduced(rows, edges[:, :-1].flatten(), edges[:, 1:].flatten(), reduction)
    result = result.view(resized(x.shape, axis, count))
    result = result if initial is None else _COMBINE[reduction](result, result.new_full((), initial))
    if how == "mean":
        sizes = offsets.diff().view(*offsets.shape[:-1], count, *inner)
        result = result / (sizes if initial is None else sizes.clamp(min=1))
    return result.to(x.dtype)


def _counts(bins: Tensor, inside: Tensor, weights: Tensor | None, count: int, dtype: Any) -> Tensor:
    amounts = inside.long() if weights is None else torch.where(inside, widened(weights), 0.0)
    places = torch.where(inside, bins.clamp(0, count - 1), 0)
    return amounts.new_zeros(count).scatter_add(0, places.flatten(), amounts.flatten()).to(dtype)


def _range(x: Tensor, bounds: Any, margin: float) -> tuple[Tensor, Tensor]:
    """The given bounds or else those of `x`, moved apart by `margin` if they are equal."""
    if bounds is None and not is_known(x.numel() == 0):
        low, high = x.amin(), x.amax()
    else:
        low, high = (x.new_full((), bound) for bound in bounds or (0, 1))
    aten._assert_async(low.isfinite() & high.isfinite(), "the range of a histogram is not finite")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


@rule(aten.histc)
def histc(x: Tensor, count: int, low: Any, high: Any) -> Tensor:
    if not x.is_floating_point() or x.dtype.itemsize < 4:
        raise Refusal("it is supported for f32 and f64")
    first, last = _range(x, None if low == high and x.numel() else (low, high), 1)
    bins = ((x - first) * count / (last - first)).long()
    return _counts(bins, (x >= first) & (x <= last), None, count, x.dtype)


@rule(aten.histogram.bins_tensor)
def histogram(x: Tensor, edges: Tensor, *, weight: Tensor | None, density: bool) -> tuple[Tensor, Tensor]:
    bins = torch.searchsorted(edges, x, right=True) - 1
    counts = _counts(bins, (x >= edges[0]) & (x <= edges[-1]), weight, edges.shape[0] - 1, x.dtype)
    return counts / counts.sum() / edges.diff() if density else counts, edges


def _even_edges(x: Tensor, count: int, bounds: Any) -> Tensor:
    low, high = _range(x, bounds, 0.5)
    steps, width = torch.arange(count + 1), (high - low) / count
    # From both ends, as linspace does, so that the last edge is exact.
    return torch.where(steps < (count + 1) // 2, low + width * steps, high - width * (count - steps))


@rule(aten.histogram.bin_ct)
def histogram_of_even_bins(x: Tensor, count: int, *, range: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return histogram(x, _even_edges(x, count, range), **options)


@rule(aten._histogramdd_bin_edges.default)
def edges_of_each_axis(x: Tensor, counts: Any, *, range: Any, **_: Any) -> list[Tensor]:
    return [
        _even_edges(x[..., n], count, range and range[2 * n : 2 * n + 2]) for n, count in enumerate(counts)
    ]


@rule(aten._histogramdd_from_bin_tensors.default)
def joint_histogram(x: Tensor, all_edges: Any, *, weight: Tensor | None, density: bool) -> Tensor:
    bins: Any = 0
    inside: Any = True
    volumes = x.new_ones(())
    for values, edges in zip(x.unbind(-1), all_edges, strict=True):
        count = edges.shape[0] - 1
        bins = bins * count + (torch.searchsorted(edges, values, right=True) - 1).clamp(0, count - 1)
        inside = (values >= edges[0]) & (values <= edges[-1]) & inside
        volumes = volumes.unsqueeze(-1) * edges.diff()
    counts = _counts(bins, inside, weight, volumes.numel(), x.dtype).view(volumes.shape)
    return counts / counts.sum() / volumes if density else counts


@rule(aten._histogramdd_from_bin_cts.default)
def joint_histogram_of_even_bins(x: Tensor, counts: Any, *, range: Any, **options: Any) -> Tensor:
    return joint_histogram(x, edges_of_each_axis(x, counts, range=range), **options)


@rule(aten.mode.default)
def mode(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The smallest of the commonest values, and its last position."""
    if x.dim() == 0:
        return x, torch.zeros((), dtype=torch.int64)
    values, indices = x.movedim(dim, -1).sort(stable=True)
    keys = values.to(torch.uint8) if x.dtype == torch.bool else values
    run_lengths = positions(keys, -1) - torch.searchsorted(keys, keys)
    best = torch.where(keys.isnan(), 0, run_lengths).argmax(-1, keepdim=True)
    value, index = (part.gather(-1, best).movedim(-1, dim) for part in (values, indices))
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))
