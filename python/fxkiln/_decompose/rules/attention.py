"""Attention as two batched products around a softmax, in f32 for half-precision operands."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from .common import aten, is_known, widened


def _shared_heads(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with each head repeated for the query heads of its group."""
    if (
        x.dim() < 3
        or query.dim() < 3
        or is_known(x.shape[-3] == 1)
        or is_known(query.shape[-3] == 1)
        or is_known(x.shape[-3] == query.shape[-3])
    ):
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], query.shape[-3] // x.shape[-3], -1, -1).flatten(-4, -3)


def _scale(query: Tensor, scale: float | None) -> Any:
    return 1 / torch._sym_sqrt(query.shape[-1]) if scale is None else scale  # type: ignore[attr-defined]


def scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    result = (widened(query) @ widened(_shared_heads(key, query)).mT) * _scale(query, scale)
    if mask is not None:
        result = torch.where(mask, result, -math.inf) if mask.dtype == torch.bool else result + widened(mask)
    if causal:
        visible = torch.arange(result.shape[-1]) <= torch.arange(result.shape[-2]).unsqueeze(-1)
        result = torch.where(visible, result, -math.inf)
    return result


def weighted(probabilities: Tensor, query: Tensor, value: Tensor) -> Tensor:
    return (probabilities @ widened(_shared_heads(value, query))).to(query.dtype)


def normalisers(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's maximum, and the logarithm of its total after that is subtracted.

    Both are zero for a row that is wholly masked, so that its probabilities come back as zeros.
    """
    largest = logits.new_zeros(logits.shape[:-1]) if is_known(logits.shape[-1] == 0) else logits.amax(-1)
    shift = torch.where(largest == -math.inf, 0.0, largest)
    total = (logits - shift.unsqueeze(-1)).exp().sum(-1)
    return shift, torch.where(total == 0, 0.0, total.log())


def log_sum_exp(logits: Tensor) -> Tensor:
    return torch.add(*normalisers(logits))


def gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    probabilities: Tensor,
    scale: Any,
    keep: Any,
) -> tuple[Tensor, ...]:
    """Of query, key, value and the scores. `keep` is dropout's scaled mask, or None."""

    def rounded(x: Tensor) -> Tensor:
        """As PyTorch's kernels round it, which lets matrix units multiply it."""
        return widened(x.to(query.dtype))

    grad = widened(grad)
    grad_probabilities = grad @ widened(_shared_heads(value, query)).mT
    grad_value = rounded(probabilities if keep is None else probabilities * keep).mT @ grad
    if keep is not None:
        grad_probabilities = grad_probabilities * keep
    grad_scores = probabilities * (grad_probabilities - (grad * widened(out)).sum(-1, keepdim=True))
    slopes = rounded(grad_scores)
    grad_query = (slopes @ widened(_shared_heads(key, query))) * _scale(query, scale)
    grad_key = (slopes.mT @ widened(query)) * _scale(query, scale)
    if key.shape[-3] != query.shape[-3]:
        grad_key, grad_value = (g.unflatten(-3, (key.shape[-3], -1)).sum(-3) for g in (grad_key, grad_value))
    return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype), grad_scores


@rule(
    aten.scaled_dot_product_attention, because="it scales the queries and the keys, each in a pass of its own"
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(f"query, key and value differ in dtype: {query.dtype}, {key.dtype}, {value.dtype}")
    probabilities = aten._safe_softmax(scores(query, key, mask, causal, scale), -1)
    return weighted(torch.dropout(probabilities, dropout, True), query, value)


@rule(
    aten._scaled_dot_product_flash_attention_for_cpu,
    because="its second result is the probabilities, not their log-sum-exp",
)
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, *, attn_mask: Any, scale: Any
) -> tuple[Tensor, Tensor]:
    logits = scores(query, key, attn_mask, causal, scale)
    return weighted(aten._safe_softmax(logits, -1), query, value), log_sum_exp(logits)


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    total: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Any,
    scale: Any,
) -> tuple[Tensor, ...]:
    probabilities = (scores(query, key, attn_mask, causal, scale) - total.unsqueeze(-1)).exp()
    return gradients(grad, query, key, value, out, probabilities, scale, None)[:3]


_PADDING_MASK = 1


@rule(aten._native_multi_head_attention)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """The inference path of `nn.MultiheadAttention`, where any mask value but zero hides a key."""
    query, key, value = (
        aten.linear(*operands).unflatten(-1, (heads, width // heads)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    if mask is not None and mask_type == _PADDING_MASK and mask.dim() == 2:
        mask = mask[:, None, None, :]
    probabilities = scores(query, key, None if mask is None else mask == 0, False, None).softmax(-1)
    result = aten.linear(
        weighted(probabilities, query, value).transpose(1, 2).flatten(2), out_weight, out_bias
    )
    if not need_weights:
        return result, None
    return result, (probabilities.mean(1) if average_weights else probabilities).to(query.dtype)


@rule(aten._transformer_encoder_layer_fwd)
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The inference path of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, eps), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))

    def attend(x: Tensor) -> Tensor:
        return multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        return aten.linear((aten.gelu if use_gelu else aten.relu)(aten.linear(x, *up)), *down)

    for block, norm in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(aten.layer_norm(x, [width], *norm, eps))
        else:
            x = aten.layer_norm(x + block(x), [width], *norm, eps)
    return x
