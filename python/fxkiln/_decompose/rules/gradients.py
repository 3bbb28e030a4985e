"""Gradients that PyTorch 2.13 does not decompose, or decomposes into needless passes over memory."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from ..registry import rule
from .common import along, aten, is_known, positions, resized, widened

_NO_REDUCTION, _MEAN = 0, 1


@rule(
    aten.nll_loss_backward,
    aten.nll_loss2d_backward,
    because="it scatters, where a comparison fuses with the gradient of the softmax",
)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    classes = min(x.dim() - 1, 1)
    target = target.view(1) if x.dim() == 1 else target.unsqueeze(classes)
    valid = (target == ignored) | ((target >= 0) & (target < x.shape[classes]))
    aten._assert_async(valid.all(), "nll_loss: a target is out of range")
    share = widened(grad).view(target.shape) if reduction == _NO_REDUCTION else widened(grad)
    share = -share / total if reduction == _MEAN else -share
    if weight is not None:
        share = share * along(widened(weight), classes, x.dim())
    chosen = positions(x, classes).int() == torch.where(target == ignored, -1, target).int()
    return torch.where(chosen, share, 0).to(x.dtype)


@rule(aten._weight_norm_interface_backward)
def weight_norm_backward(grad: Tensor, direction: Tensor, length: Tensor, norm: Tensor, dim: int) -> Any:
    others = [axis for axis in range(direction.dim()) if axis != dim % direction.dim()]
    unit = widened(direction) / norm
    radial = widened(grad) * unit
    radial = radial.sum(others, keepdim=True) if others else radial
    return (length / norm * (grad - unit * radial)).to(direction.dtype), radial.to(length.dtype)


@rule(aten.hardshrink_backward, aten.softshrink_backward)
def shrink_backward(grad: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0, grad)


@rule(aten.masked_scatter_backward)
def masked_scatter_backward(grad: Tensor, mask: Tensor, sizes: Any) -> Tensor:
    count, chosen = math.prod(sizes), mask.expand(grad.shape).flatten()
    # Elements that were not chosen go to a spare place at the end.
    places = torch.where(chosen, chosen.cumsum(0) - 1, count)
    return grad.new_zeros(count + 1).index_put([places], grad.flatten())[:count].view(sizes)


@rule(aten.embedding_dense_backward, because="it writes every row of the table")
def embedding_backward(grad: Tensor, indices: Tensor, count: Any, padding: Any, by_frequency: bool) -> Any:
    """For a large table, sums only the rows that were read. Whatever uses the gradient then gathers them."""
    if by_frequency:
        return NotImplemented
    indices = indices.flatten()
    used, width = indices.shape[0], grad.shape[-1]
    rows = torch.where((indices == padding).unsqueeze(1), 0, widened(grad).reshape(used, width))
    if not 0 < 4 * optimization_hint(used, 0) <= optimization_hint(count, 0):
        return rows.new_zeros(count, width).index_put([indices], rows, True).to(grad.dtype)
    # Each row of the table points to one of its occurrences, or past them to a row of zeros.
    unused = torch.full((count,), used, dtype=torch.int32)
    places = unused.index_put([indices], torch.arange(used, dtype=torch.int32))
    sums = rows.new_zeros(used + 1, width).index_put([places[indices]], rows, True)
    return sums.index_select(0, places).to(grad.dtype)


@rule(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(grad: Tensor, x: Tensor, amounts: Any) -> Tensor:
    total = widened(grad)
    for dim, before in zip(range(x.dim() - 1, -1, -1), amounts[::2], strict=False):
        sources = (torch.arange(total.shape[dim]) - before).clamp(0, x.shape[dim] - 1)
        total = total.new_zeros(resized(total.shape, dim, x.shape[dim])).index_add(dim, sources, total)
    return total.to(x.dtype)


@rule(aten._cdist_backward)
def cdist_backward(grad: Tensor, x: Tensor, y: Tensor, p: float, distances: Tensor) -> Tensor:
    """For `x`. Where a distance has no slope, eager takes zero."""
    if is_known(grad.numel() == 0):
        return torch.zeros_like(x)
    difference, distances = widened(x).unsqueeze(-2) - widened(y).unsqueeze(-3), widened(distances)[..., None]
    if p in (0, 1):
        slopes = difference.sign() * p
    elif p == math.inf:
        slopes = difference.sign() * (difference.abs() == distances)
    else:
        slopes = difference.sign() * (difference.abs() / distances) ** (p - 1)
        slopes = torch.where((distances == 0) | (difference == 0), 0.0, slopes)
    return (widened(grad).unsqueeze(-1) * slopes).sum(-2).to(x.dtype)


@rule(aten._pdist_backward)
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)

    def symmetric(pairs: Tensor) -> Tensor:
        upper = pairs.new_zeros(x.shape[0], x.shape[0]).index_put([first, second], pairs)
        return upper + upper.T

    return cdist_backward(symmetric(grad), x, x, p, symmetric(distances))
