"""Attention whose backward pass computes the probabilities again, from two numbers for each row.

`fuse-attention` then makes the forward pass one kernel, and each gradient another.
"""

from typing import Any

import torch
from torch import Tensor

from ..._decompose.rules.attention import gradients, normalisers, scores, weighted

aten = torch.ops.aten


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Any,
        dropout: float,
        causal: bool,
        scale: Any,
    ) -> Tensor:
        logits = scores(query, key, mask, causal, scale)
        probabilities = aten._safe_softmax(logits, -1)
        kept = None
        if dropout:
            probabilities, kept = torch.native_dropout(probabilities, dropout, True)
        out = weighted(probabilities, query, value)
        ctx.save_for_backward(query, key, value, mask, out, kept, *normalisers(logits))
        ctx.options = dropout, causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, mask, out, kept, shift, log_total = ctx.saved_tensors
        dropout, causal, scale = ctx.options
        with torch.autocast("cpu", enabled=False):
            # Their sum would lose the total beside a mask's huge negative number.
            shifted = scores(query, key, mask, causal, scale) - shift.unsqueeze(-1)
            probabilities = (shifted - log_total.unsqueeze(-1)).exp()
            keep = None if kept is None else kept.to(probabilities.dtype) * (1 / (1 - dropout))
            *grads, of_scores = gradients(grad, query, key, value, out, probabilities, scale, keep)
        return *grads, of_scores if ctx.needs_input_grad[3] else None, None, None, None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for a call that is left to PyTorch, which also reports what is wrong with an invalid one."""
    operands = [query, key, value, attn_mask]
    if torch.is_autocast_enabled("cpu"):
        narrow = torch.get_autocast_dtype("cpu")
        castable = (torch.float16, torch.bfloat16, torch.float32)
        operands = [x.to(narrow) if x is not None and x.dtype in castable else x for x in operands]
    usual = (
        all(x is not None and x.dim() == 4 and x.dtype == operands[0].dtype for x in operands[:3])  # type: ignore[union-attr]
        and key.shape[1] == value.shape[1]
        and (query.shape[1] == key.shape[1] or (enable_gqa and query.shape[1] % key.shape[1] == 0))
        and (attn_mask is None or attn_mask.dtype == torch.bool or attn_mask.is_floating_point())
        and 0 <= dropout_p < 1
    )
    if not usual:
        return None
    with torch.autocast("cpu", enabled=False):
        return _Attention.apply(*operands, dropout_p, is_causal, scale)
