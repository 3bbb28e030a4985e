"""Transposed convolutions and gradients, as plain convolutions and matrix products."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..aliasing import dense_strides, memory_order
from ..registry import rule
from ..state import tracer
from .common import along, aten, is_known, pad_dim, per_axis, windows


@rule(aten.convolution, aten._convolution.default)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
    *_: Any,
) -> Tensor:
    axes = weight.dim() - 2
    stride, padding, dilation = (per_axis(values, axes) for values in (stride, padding, dilation))
    if axes < 1 or not len(stride) == len(padding) == len(dilation) == axes:
        raise RuntimeError(f"a weight of shape {list(weight.shape)} does not fit strides of {stride}")
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if x.dim() != weight.dim() or x.shape[1] != channels or weight.shape[0] % groups:
        raise RuntimeError(f"a weight of shape {list(weight.shape)} does not fit an input of {list(x.shape)}")
    if any(other is not None and other.dtype != x.dtype for other in (weight, bias)):
        raise RuntimeError(f"the input is {x.dtype}, but the weight or the bias is not")
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilation, strict=True)]
    if transposed:
        extra = per_axis(output_padding, axes)
        sizes = [(x.shape[2 + a] - 1) * stride[a] - 2 * padding[a] + spans[a] + extra[a] for a in range(axes)]
        result = _transposed(x, weight, stride, padding, dilation, groups, sizes)
        return result if bias is None else result + along(bias, 1, result.dim())
    if any(x.shape[2 + a] + 2 * padding[a] < spans[a] for a in range(axes)):
        raise RuntimeError(f"a kernel of {spans} is larger than the padded input {list(x.shape[2:])}")
    sizes = [(x.shape[2 + a] + 2 * padding[a] - spans[a]) // stride[a] + 1 for a in range(axes)]
    shape, channels_last = [x.shape[0], weight.shape[0], *sizes], [0, *range(2, x.dim()), 1]
    follows = axes > 1 and any(
        memory_order(t) == channels_last and is_known(t.shape[1] > 1) for t in (x, weight)
    )
    result = tracer().recorder.blank(shape, x.dtype, dense_strides(shape, channels_last if follows else None))
    arguments = (x, weight, bias, stride, padding, dilation, False, [0] * axes, groups)
    return tracer().recorder.record(aten.convolution.default, arguments, {}, result)


def _cropped(x: Tensor, dim: int, start: Any, length: Any, slack: int) -> Tensor:
    """`length` elements from `start`, with zeros outside `x`. They end at most `slack` past it."""
    missing = start + length - x.shape[dim]
    after = max(missing, 0) if isinstance(missing, int) else slack
    return pad_dim(x, dim, max(-start, 0), after).narrow(dim, max(start, 0), length)


def _transposed(
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    sizes: Any,
) -> Tensor:
    """Outputs whose positions agree modulo the stride are a plain convolution with some of the taps.

    Inserting zeros into the input instead would multiply the work by the product of the strides.
    """
    axes = range(len(stride))
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    if all(dilation[a] == 1 and weight.shape[2 + a] % stride[a] == 0 for a in axes) and max(stride) > 1:
        phases, starts = _all_phases(x, weight, stride, groups), padding
    else:
        counts = [(sizes[a] + stride[a] - 1) // stride[a] for a in axes]
        parts = [
            _one_phase(x, weight, phase, stride, padding, dilation, groups, counts)
            for phase in itertools.product(*map(range, stride))
        ]
        phases, starts = torch.stack(parts, 2).unflatten(2, stride), [0 for _ in axes]
    order = [dim for a in axes for dim in (2 + len(stride) + a, 2 + a)]
    lengths = [phases.shape[2 + len(stride) + a] * stride[a] for a in axes]
    result = phases.permute(0, 1, *order).reshape(*phases.shape[:2], *lengths)
    for a in axes:
        result = _cropped(result, 2 + a, starts[a], sizes[a], stride[a])
    return result


def _all_phases(x: Tensor, weight: Tensor, stride: list[int], groups: int) -> Tensor:
    """One convolution with a channel per phase, for kernels that give every phase as many taps."""
    axes = range(len(stride))
    taps = [weight.shape[2 + a] // stride[a] for a in axes]
    split = weight.view(*weight.shape[:2], *(size for a in axes for size in (taps[a], stride[a])))
    by_phase = split.permute(0, *(3 + 2 * a for a in axes), 1, *(2 + 2 * a for a in axes))
    kernel = by_phase.flatten(0, len(stride)).flip([2 + a for a in axes])
    result = aten.convolution(x, kernel, None, [1], [count - 1 for count in taps], [1], False, [0], groups)
    return result.unflatten(1, (weight.shape[0], *stride))


def _one_phase(
    x: Tensor, weight: Tensor, phase: Any, stride: Any, padding: Any, dilation: Any, groups: int, counts: Any
) -> Tensor:
    shape = [x.shape[0], weight.shape[0], *counts]
    spacing, margins = [], []
    for axis, step in enumerate(stride):
        dim, reach = 2 + axis, phase[axis] + padding[axis]
        common, size = math.gcd(step, dilation[axis]), weight.shape[dim]
        first = next(
            (tap for tap in range(min(size, step)) if (reach - tap * dilation[axis]) % step == 0), None
        )
        if first is None:
            return x.new_zeros(shape)
        taps = range(first, size, step // common)
        weight = aten.slice(weight, dim, first, None, taps.step).flip(dim)
        spacing.append(dilation[axis] // common)
        start = (reach - taps[-1] * dilation[axis]) // step
        length = counts[axis] + (len(taps) - 1) * spacing[-1]
        symmetric = start <= 0 and is_known(length == x.shape[dim] - 2 * start)
        margins.append(-start if symmetric else 0)
        if not symmetric:
            x = _cropped(x, dim, start, length, 2 * (taps[-1] + 1) * dilation[axis] + step)
    return aten.convolution(x, weight, None, [1], margins, spacing, False, [0], groups)


def _weight_gradient(
    grad: Tensor, x: Tensor, shape: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    axes = range(len(stride))
    patches = aten.constant_pad_nd(x, [amount for pad in reversed(padding) for amount in (pad, pad)])
    for a in axes:
        patches = windows(patches, 2 + a, shape[2 + a], stride[a], dilation[a]).narrow(
            2 + a, 0, grad.shape[2 + a]
        )
    places = grad.shape[0] * math.prod(grad.shape[2:])
    patches = patches.unflatten(1, (groups, shape[1]))
    order = [1, 0, *(3 + a for a in axes), 2, *(3 + len(stride) + a for a in axes)]
    patches = patches.permute(order).reshape(groups, places, math.prod(shape[1:]))
    grad = grad.transpose(0, 1).reshape(groups, shape[0] // groups, places)
    return (grad[0] @ patches[0] if groups == 1 else torch.bmm(grad, patches)).view(shape)


@rule(aten.convolution_backward)
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    geometry = [per_axis(values, x.dim() - 2) for values in (stride, padding, dilation)]
    stride, padding, dilation = geometry
    grad_x = grad_weight = grad_bias = None
    if wanted[0] and transposed:
        grad_x = aten.convolution(grad, weight, None, stride, padding, dilation, False, [0], groups)
        for dim in range(2, x.dim()):
            grad_x = grad_x.narrow(dim, 0, x.shape[dim])
    elif wanted[0]:
        grad_x = _transposed(grad, weight, stride, padding, dilation, groups, x.shape[2:])
    if wanted[1]:
        small, large = (x, grad) if transposed else (grad, x)
        grad_weight = _weight_gradient(small, large, weight.shape, stride, padding, dilation, groups)
    if wanted[2]:
        grad_bias = grad.sum([0, *range(2, grad.dim())])
    return grad_x, grad_weight, grad_bias
