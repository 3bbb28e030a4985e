"""Batch, group, instance, layer and RMS normalisation."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from ..state import tracer
from .common import along, aten, widened

_UNFOLDED = "it multiplies every element by the inverse deviation, and again by the weight"


def _channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * along(widened(weight), 1, x.dim())
    return x if bias is None else x + along(widened(bias), 1, x.dim())


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """The result, the saved mean and inverse deviation, and the new running statistics."""
    wide = widened(x)
    saved_dtype = next((part.dtype for part in (weight, mean) if part is not None), x.dtype)
    if not training:
        # One multiply and one add per element; the rest depends on weights alone.
        scale = (widened(variance) + eps).rsqrt()
        scale = scale if weight is None else scale * widened(weight)
        shift = -widened(mean) * scale
        result = _channel_affine(wide, scale, shift if bias is None else shift + widened(bias))
        nothing = x.new_zeros(0, dtype=saved_dtype)
        return result.to(x.dtype), nothing, nothing, mean, variance
    batch_variance, batch_mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
    inverse = (batch_variance + eps).rsqrt()
    centred = wide - along(batch_mean, 1, x.dim())
    result = _channel_affine(centred, inverse if weight is None else inverse * widened(weight), bias)
    count = x.shape[0] * math.prod(x.shape[2:])
    if mean is not None:
        mean = (momentum * batch_mean + (1 - momentum) * widened(mean)).to(mean.dtype)
    if variance is not None:
        unbiased = batch_variance * count / (count - 1)
        variance = (momentum * unbiased + (1 - momentum) * widened(variance)).to(variance.dtype)
    return result.to(x.dtype), batch_mean.to(saved_dtype), inverse.to(saved_dtype), mean, variance


rule(aten._native_batch_norm_legit_functional, because=_UNFOLDED)(_batch_norm)


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default, because=_UNFOLDED)
def native_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    *results, new_mean, new_variance = _batch_norm(x, weight, bias, mean, variance, *options)
    for statistic, new in ((mean, new_mean), (variance, new_variance)):
        if new is not statistic:
            statistic.copy_(new)
    return tuple(results)


@rule(aten._native_batch_norm_legit.no_stats, because=_UNFOLDED)
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return native_batch_norm(x, weight, bias, None, None, *options)


def _with_reserve(op: Any, training: bool) -> None:
    @rule(op, because=_UNFOLDED)
    def batch_norm_and_reserve(*args: Any) -> Any:
        return *native_batch_norm(*args[:5], training, *args[5:]), torch.zeros(0, dtype=torch.uint8)


_with_reserve(aten._batch_norm_with_update, training=True)
_with_reserve(aten._batch_norm_no_update, training=False)


def group_norm(x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> tuple[Tensor, ...]:
    # Spatial dimensions stay apart, so that an input in any layout is read without index division.
    grouped = widened(x).view(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])
    variance, mean = torch.var_mean(grouped, list(range(2, grouped.dim())), correction=0, keepdim=True)
    inverse = (variance + eps).rsqrt()
    result = _channel_affine(((grouped - mean) * inverse).view(x.shape), weight, bias)
    dtype = x.dtype if weight is None else weight.dtype
    return result.to(x.dtype), *(part.view(x.shape[0], groups).to(dtype) for part in (mean, inverse))


rule(aten.native_group_norm, because="it merges the spatial dimensions, and fixes their dynamic sizes")(
    lambda x, w, b, n, c, hw, groups, eps: group_norm(x, w, b, groups, eps)
)
rule(aten.group_norm, because="it rules out a dynamic size of 1")(
    lambda x, groups, w, b, eps, cudnn: group_norm(x, w, b, groups, eps)[0]
)


@rule(aten.native_layer_norm)
def native_layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    outer = x.dim() - len(shape)
    given = [part for part in (weight, bias) if part is not None]
    if any(list(sizes) != list(shape) for sizes in (x.shape[outer:], *(part.shape for part in given))):
        raise RuntimeError(f"cannot normalise a tensor of shape {list(x.shape)} over {list(shape)}")
    if any(part.dtype != x.dtype for part in given):
        weight, bias = (part if part is None else part.float() for part in (weight, bias))
        result, mean, inverse = native_layer_norm(x.float(), shape, weight, bias, eps)
        return result.to(x.dtype), mean, inverse
    recorder, statistics = tracer().recorder, [*x.shape[:outer], *[1] * len(shape)]
    results = tuple(recorder.blank(sizes, x.dtype) for sizes in (x.shape, statistics, statistics))
    return recorder.record(aten.native_layer_norm.default, (x, list(shape), weight, bias, eps), {}, results)
