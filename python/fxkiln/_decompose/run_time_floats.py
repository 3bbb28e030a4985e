"""The calls of `torch.nn.functional` whose floats, such as `eps`, are read from tensors at run time.

Dynamo with `dynamic=True` passes a module's floats so. PyTorch 2.13's own versions of these functions
branch on such a float, or hand it to a binding that needs its value, before any rule is reached.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import Refusal
from .rules import attention, normalization, random
from .rules.common import aten, widened
from .scalars import depends_on_data
from .state import leaves

Function = Callable[..., Any]

_VERSIONS: dict[Any, Function] = {}


def version_for(target: Any, args: Any, kwargs: Any) -> Any:
    """What to call in place of `target`, given these arguments."""
    if target not in _VERSIONS:
        return target
    operands = leaves([args, list(kwargs.values())])
    is_needed = any(isinstance(operand, torch.SymFloat) and depends_on_data(operand) for operand in operands)
    return _VERSIONS[target] if is_needed else target


def _replaces(*functions: Function) -> Callable[[Function], Function]:
    """The version gets every parameter of the first function, in order, with defaults filled in."""

    def register(version: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return version(*bound.args)

        signature = inspect.signature(functions[0])
        _VERSIONS.update(dict.fromkeys(functions, call))
        return version

    return register


def _written(x: Tensor, result: Tensor, in_place: bool) -> Tensor:
    return x.copy_(result) if in_place else result


@_replaces(F.layer_norm)
def _layer_norm(x: Tensor, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor:
    if list(x.shape[x.dim() - len(shape) :]) != list(shape):
        raise RuntimeError(f"cannot normalise a tensor of shape {list(x.shape)} over {list(shape)}")
    variance, mean = torch.var_mean(widened(x), list(range(-len(shape), 0)), correction=0, keepdim=True)
    result = (widened(x) - mean) * (variance + eps).rsqrt()
    result = result if weight is None else result * widened(weight)
    return (result if bias is None else result + widened(bias)).to(x.dtype)


@_replaces(F.rms_norm, torch.rms_norm)
def _rms_norm(x: Tensor, shape: Any, weight: Any, eps: Any) -> Tensor:
    wide = widened(x)
    result = wide * ((wide * wide).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (result if weight is None else result * widened(weight)).to(x.dtype)


@_replaces(F.group_norm)
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: Any) -> Tensor:
    return normalization.group_norm(x, weight, bias, groups, eps)[0]


@_replaces(F.batch_norm)
def _batch_norm(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return normalization.native_batch_norm(x, weight, bias, mean, variance, *options)[0]


@_replaces(F.instance_norm)
def _instance_norm(
    x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, own_statistics: bool, momentum: Any, eps: Any
) -> Any:
    if not own_statistics:
        return _batch_norm(x, mean, variance, weight, bias, False, momentum, eps)
    if mean is not None:
        statistics = torch.var_mean(widened(x), list(range(2, x.dim())))
        for running, new in zip((variance, mean), statistics, strict=True):
            running.copy_(widened(running) * (1 - momentum) + new.mean(0) * momentum)
    return _group_norm(x, x.shape[1], weight, bias, eps)


def _dropout(shared_axes: int) -> Function:
    """One draw serves the last `shared_axes` dimensions."""

    def dropout(x: Tensor, p: Any, training: bool, in_place: bool) -> Tensor:
        if not training:
            return x
        chance = torch.full((), p, dtype=torch.float64)
        aten._assert_async((chance >= 0) & (chance <= 1), "a dropout probability must lie between 0 and 1")
        shape = [*x.shape[: x.dim() - shared_axes], *[1] * shared_axes]
        # The same draws as for a fixed probability, which is how a check repeats them in eager.
        kept = (
            random.uniform(shape, torch.float32) < 1 - chance if shared_axes else random.kept(shape, chance)
        )
        scale = torch.where(chance < 1, 1 / (1 - chance), 0.0)
        return _written(x, (widened(x) * kept * scale).to(x.dtype), in_place)

    return dropout


for _axes, _function in enumerate((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)):
    _replaces(_function)(_dropout(_axes))


@_replaces(F.alpha_dropout)
@_replaces(F.feature_alpha_dropout)
def _alpha_dropout(x: Tensor, p: Any, training: bool, in_place: bool) -> Tensor:
    if training:
        raise Refusal("its probability depends on tensor values")
    return x


@_replaces(F.hardtanh)
def _hardtanh(x: Tensor, low: Any, high: Any, in_place: bool) -> Tensor:
    return _written(x, x.clamp(low, high).to(x.dtype), in_place)


@_replaces(F.elu)
def _elu(x: Tensor, alpha: Any, in_place: bool) -> Tensor:
    return _written(x, torch.where(x > 0, x, (widened(x).expm1() * alpha).to(x.dtype)), in_place)


@_replaces(F.celu)
def _celu(x: Tensor, alpha: Any, in_place: bool) -> Tensor:
    return _written(x, torch.where(x > 0, x, ((widened(x) / alpha).expm1() * alpha).to(x.dtype)), in_place)


@_replaces(F.interpolate)
def _interpolate(*_: Any) -> Tensor:
    raise Refusal("its scale, and so the size of its result, depends on tensor values")


@_replaces(F.pad)
def _pad(x: Tensor, amounts: Any, mode: str, value: Any) -> Tensor:
    inside = F.pad(torch.ones_like(x, dtype=torch.bool), amounts, mode)
    return F.pad(x, amounts, mode).masked_fill(~inside, value)


@_replaces(F.cross_entropy)
def _cross_entropy(*args: Any) -> Tensor:
    *others, smoothing = args
    sharp, smooth = (F.cross_entropy(*others, label_smoothing=share) for share in (0.0, 1.0))  # type: ignore[misc]
    # The smooth loss is infinite where any score is masked, so it is left out, not multiplied by zero.
    is_smoothed = torch.full((), smoothing > 0)
    return torch.where(is_smoothed, sharp * (1 - smoothing) + smooth * smoothing, sharp)


@_replaces(F.huber_loss)
def _huber_loss(x: Tensor, target: Tensor, reduction: str, delta: Any, weight: Any) -> Tensor:
    # PyTorch 2.13's stubs lack `weight`.
    return F.huber_loss(x / delta, target / delta, reduction, 1.0, weight) * delta * delta  # type: ignore[call-arg]


@_replaces(F.smooth_l1_loss)
def _smooth_l1_loss(x: Tensor, target: Tensor, *options: Any) -> Tensor:
    *reduction, beta = options
    distance = (x - target).abs()
    losses = torch.where(distance < beta, distance * distance / (2 * beta), distance - beta / 2)
    return F.l1_loss(losses, torch.zeros_like(losses), *reduction)


@_replaces(F.multi_head_attention_forward)
def _multi_head_attention(*args: Any) -> Any:
    before, probability, after = args[:10], args[10], args[11:]
    training = after[2]
    return F.multi_head_attention_forward(*before, probability if training else 0.0, *after)  # type: ignore[call-arg]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    probabilities = aten._safe_softmax(attention.scores(query, key, attn_mask, is_causal, scale), -1)
    drop = version_for(F.dropout, (dropout_p,), {})
    return attention.weighted(drop(probabilities, dropout_p), query, value)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: Any = 1e-8) -> Tensor:
    first, second = (F.normalize(x, dim=dim, eps=eps) for x in torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _softshrink(x: Tensor, lambd: Any) -> Tensor:
    return x - x.clamp(-lambd, lambd)


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    # Where `beta` is zero, eager does not read `input`, which may be uninitialised.
    return batch1.bmm(batch2) * alpha + (input * beta).masked_fill(torch.full((), beta == 0), 0)


# Bindings have no signature to inspect.
_VERSIONS[F.scaled_dot_product_attention] = _attention
_VERSIONS[F.cosine_similarity] = _cosine_similarity
_VERSIONS[F.softshrink] = _softshrink
_VERSIONS[torch.baddbmm] = _VERSIONS[torch.Tensor.baddbmm] = _baddbmm
_VERSIONS[torch._C._nn.pad] = _VERSIONS[F.pad]
