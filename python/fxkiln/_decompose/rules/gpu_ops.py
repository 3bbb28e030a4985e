"""CUDA-only operations and Inductor's prims as plain PyTorch, for the tracer and for eager alike.

Attention's dropout mask is a function of the seed that the forward operation returns, so a backward
operation compiled by fxkiln regenerates it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import attention, pooling, random
from .common import aten, pad_dim, widened

_SEED_RANGE = 2**62
# The memory-efficient kernel pads each row of log-sum-exps to a multiple of this.
_EFFICIENT_ALIGNMENT = 32


def _keep(shape: Any, dropout: float, seed: Tensor) -> Tensor | None:
    if not dropout:
        return None
    return random.kept(shape, dropout, random.key_from_seed(seed.flatten()[0])) / (1 - dropout)


def _forward(q: Tensor, k: Tensor, v: Tensor, bias: Any, dropout: float, causal: bool, scale: Any) -> Any:
    """The output, the log-sum-exp of each row, and the seed of the dropout mask."""
    seed = torch.randint(_SEED_RANGE, ()) if dropout else torch.zeros((), dtype=torch.int64)
    if not dropout and q.shape[-1] == v.shape[-1] and (bias is None or bias.dtype == q.dtype):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        q, k, v = (part.contiguous() for part in (q, k, v))
        return *flash(q, k, v, 0.0, causal, attn_mask=bias, scale=scale), seed
    logits = attention.scores(q, k, bias, causal, scale)
    probabilities, keep = aten._safe_softmax(logits, -1), _keep(logits.shape, dropout, seed)
    out = attention.weighted(probabilities if keep is None else probabilities * keep, q, v)
    return out, attention.log_sum_exp(logits), seed


def _backward(
    tensors: Any, total: Tensor, bias: Any, dropout: float, seed: Tensor, causal: bool, scale: Any
) -> Any:
    grad, q, k, v, out = tensors
    total = total.flatten(2)[..., : q.shape[-2]].unsqueeze(-1)
    probabilities = (attention.scores(q, k, bias, causal, scale) - total).exp()
    keep = _keep(probabilities.shape, dropout, seed)
    return attention.gradients(grad, q, k, v, out, probabilities, scale, keep)


def _bottom_right(q: Tensor, k: Tensor, causal: bool) -> tuple[Tensor | None, bool]:
    """Flash attention aligns a causal mask with the last key, the other kernels with the first."""
    if not causal or q.shape[-2] == k.shape[-2]:
        return None, causal
    hidden = torch.arange(k.shape[-2]) > torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2]).unsqueeze(-1)
    return torch.where(hidden, -torch.inf, 0.0).to(q.dtype), False


def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
) -> Any:
    out, total, seed = _forward(query, key, value, attn_bias, dropout_p, is_causal, scale)
    rows = total.shape[-1]
    padded = (rows + _EFFICIENT_ALIGNMENT - 1) // _EFFICIENT_ALIGNMENT * _EFFICIENT_ALIGNMENT
    total = pad_dim(total, -1, 0, _EFFICIENT_ALIGNMENT)[..., : padded if compute_log_sumexp else 0]
    return out, total, seed, torch.zeros_like(seed)


def efficient_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any,
    out: Tensor,
    total: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout_p: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: Any = None,
) -> Any:
    tensors = (grad, query, key, value, out)
    *grads, grad_scores = _backward(tensors, total, attn_bias, dropout_p, seed, is_causal, scale)
    has_bias = attn_bias is not None and wanted[3]
    return *grads, grad_scores.sum_to_size(attn_bias.shape).to(attn_bias.dtype) if has_bias else None


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: Any = None,
) -> Any:
    bias, causal = _bottom_right(query, key, is_causal)
    out, total, seed = _forward(query, key, value, bias, dropout_p, causal, scale)
    lengths = query.shape[-2], key.shape[-2]
    return out, total, None, None, *lengths, seed, torch.zeros_like(seed), query.new_zeros(0)


def flash_attention_backward(*args: Any, scale: Any = None) -> Any:
    total, dropout_p, is_causal, seed = args[5], *args[10:13]
    bias, causal = _bottom_right(args[1], args[2], is_causal)
    return _backward(args[:5], total, bias, dropout_p, seed, causal, scale)[:3]


def cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: Any = None,
) -> Any:
    out, total, seed = _forward(query, key, value, attn_bias, dropout_p, is_causal, scale)
    lengths = query.shape[-2], key.shape[-2]
    return out, total.unsqueeze(-1), None, None, *lengths, seed, torch.zeros_like(seed), None


def cudnn_attention_backward(*args: Any, scale: Any = None) -> Any:
    total, seed, bias, dropout_p, is_causal = args[5], args[6], args[8], *args[13:15]
    return _backward(args[:5], total, bias, dropout_p, seed, is_causal, scale)[:3]


def cudnn_batch_norm(*args: Any) -> Any:
    return *aten.native_batch_norm(*args), torch.zeros(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x: Tensor, grad: Tensor, *args: Any) -> Any:
    return aten.native_batch_norm_backward(grad, x, *args[:5], True, args[5], [True] * 3)


def cudnn_convolution(
    x: Tensor, weight: Tensor, pad: Any, stride: Any, dilation: Any, groups: int, *_: Any
) -> Any:
    return aten.convolution(x, weight, None, stride, pad, dilation, False, [0], groups)


def fused_dropout(x: Tensor, keep: float, generator: Any = None) -> Any:
    result, mask = aten.native_dropout(x, 1 - keep, True)
    return result, mask.to(torch.uint8)


def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return aten._softmax(x.float() if half_to_float else x, dim, False)


def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return aten._log_softmax(x.float() if half_to_float else x, dim, False)


def inductor_seeds(count: int, device: Any) -> Tensor:
    return torch.randint(_SEED_RANGE, (count,))


def inductor_seed(device: Any) -> Tensor:
    return torch.randint(_SEED_RANGE, ())


def inductor_lookup_seed(seeds: Tensor, index: int) -> Tensor:
    return seeds[index]


def inductor_random(size: Any, seed: Tensor, mode: str, *, offset: int = 0, **_: Any) -> Tensor:
    keys = random.key_from_seed(seed, 2 * offset), random.key_from_seed(seed, 2 * offset + 1)
    if mode == "rand":
        return random.uniform(size, torch.float32, keys[0])
    return random.gaussian(size, torch.float32, keys)


def inductor_randint(low: int, high: int, size: Any, seed: Tensor) -> Tensor:
    return random.integers(low, high, size, (random.key_from_seed(seed, 0), random.key_from_seed(seed, 1)))


def force_stride_order(x: Tensor, strides: Any) -> Tensor:
    return x.clone()


def fma(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return x * y + z


def prepare_softmax_online(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    largest = x.amax(dim, keepdim=True)
    return largest, widened(x - largest).exp().sum(dim, keepdim=True).to(x.dtype)


def max_pool_with_offsets(x: Tensor, kernel: Any, *options: Any) -> tuple[Tensor, Tensor]:
    _, values, tap = pooling.max_pool_taps(len(kernel), x, kernel, *options)
    return values, tap.to(torch.int8)


def max_pool_offsets_to_indices(
    taps: Tensor, kernel: Any, sizes: Any, stride: Any, padding: Any, dilation: Any
) -> Tensor:
    pool = pooling.Windows(torch.empty(sizes), len(kernel), kernel, stride, padding, dilation, True)
    pool.counts = list(taps.shape[-len(kernel) :])
    return pool.indices(taps.long())


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
    "_scaled_dot_product_cudnn_attention": cudnn_attention,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_attention_backward,
    "cudnn_batch_norm": cudnn_batch_norm,
    "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "miopen_batch_norm": aten.native_batch_norm.default,
    "miopen_batch_norm_backward": cudnn_batch_norm_backward,
    "cudnn_convolution": cudnn_convolution,
    "_fused_dropout": fused_dropout,
    "inductor_seeds": inductor_seeds,
    "inductor_seed": inductor_seed,
    "inductor_lookup_seed": inductor_lookup_seed,
    "inductor_random": inductor_random,
    "inductor_randint": inductor_randint,
    "inductor_force_stride_order": force_stride_order,
    "fma": fma,
    "prepare_softmax_online": prepare_softmax_online,
    "_low_memory_max_pool_with_offsets": max_pool_with_offsets,
    "_low_memory_max_pool_offsets_to_indices": max_pool_offsets_to_indices,
}
# The CPU has these too, but not with half_to_float set.
WIDENING: dict[str, Callable[..., Any]] = {"_softmax": softmax, "_log_softmax": log_softmax}
