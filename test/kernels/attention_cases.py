"""Attention under the masks that programs write, at sizes that have hidden, clear and ragged tiles."""

import math

import torch
from torch.nn import functional as F

aten, sdpa = torch.ops.aten, F.scaled_dot_product_attention


def operands(dtype, queries=150, keys=150, heads=1, shared=None, depth=16, width=None):
    shapes = [
        (heads, queries, depth),
        (shared or heads, keys, depth),
        (shared or heads, keys, width or depth),
    ]
    return tuple(torch.randn(1, *shape).to(dtype) for shape in shapes)


def places(q, k):
    return torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])


def under(rule):
    """Attention under the mask that `rule` makes of the positions and of any further arguments."""
    return lambda q, k, v, *rest: sdpa(q, k, v, rule(*places(q, k), *rest), enable_gqa=True)


def written_out(rule):
    """`rule` changes the scores."""

    def attend(q, k, v, *rest):
        scores = rule(q @ k.mT / 4, *places(q, k), *rest)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    return attend


def causal(q, k, v):
    return sdpa(q, k, v, is_causal=True, enable_gqa=True)


def _least(scores):
    return torch.finfo(scores.dtype).min


def masked_cases(dtype):
    """In each, positions hide some keys."""
    square, wide = operands(dtype), operands(dtype, queries=40, keys=300)
    padding = torch.rand(150) > 0.3
    return {
        "causal": (causal, square),
        "causal_tall": (causal, operands(dtype, queries=200, keys=130)),
        "window": (under(lambda i, j: (j <= i) & (i - j < 40)), square),
        "band": (under(lambda i, j: (i - j).abs() <= 20), square),
        "tril": (under(lambda i, j: torch.ones(40, 300, dtype=torch.bool).tril(100)), wide),
        "triu_of_infinity": (
            written_out(lambda s, i, j: s + s.new_full((150, 150), -math.inf).triu(1)),
            square,
        ),
        "tril_of_ones": (
            written_out(lambda s, i, j: s.masked_fill(torch.ones(150, 150).tril() == 0, -math.inf)),
            square,
        ),
        "chunks": (under(lambda i, j: i // 48 == j // 48), square),
        "prefix": (under(lambda i, j: (j <= i) | (j < 70)), square),
        "sinks": (under(lambda i, j: (j <= i) & ((i - j < 20) | (j < 4))), square),
        "empty_rows": (under(lambda i, j: j < i - 80), square),
        "empty_rows_are_nan": (written_out(lambda s, i, j: s.masked_fill(j > i - 80, -math.inf)), square),
        "finite": (written_out(lambda s, i, j: s + torch.where(j > i, _least(s), 0.0).to(s.dtype)), square),
        "finite_empty_rows": (written_out(lambda s, i, j: s.masked_fill(j > i - 9, _least(s))), square),
        "padded": (under(lambda i, j, padding: (j <= i) & padding), (*square, padding)),
        "length": (under(lambda i, j, length: (j < length)[None]), (*wide, torch.tensor(77))),
        "length_i32": (under(lambda i, j, n: j <= i + n), (*wide, torch.tensor([70], dtype=torch.int32))),
        "no_length": (under(lambda i, j, length: (j < length)[None]), (*wide, torch.tensor(-5))),
        "vast_length": (under(lambda i, j, n: (j <= n)[None]), (*wide, torch.tensor(2**63 - 1))),
        "positions": (under(lambda i, j, at: j <= at[:, None]), (*wide, torch.randint(60, 140, (40,)))),
        "biased": (
            written_out(lambda s, i, j: (s - 0.05 * (i - j).to(s.dtype)).masked_fill(j > i, -math.inf)),
            square,
        ),
    }


def decoding_cases(dtype):
    """Few queries, over many keys or with heads in groups."""
    cached = under(lambda i, j, past: j <= i + past)
    step = operands(dtype, queries=1, keys=700, heads=6, shared=2)
    return {
        "one_query": (sdpa, operands(dtype, queries=1, keys=600)),
        "grouped": (causal, operands(dtype, queries=21, keys=40, heads=6, shared=2)),
        "one_shared_head": (
            lambda *qkv: sdpa(*qkv).tanh(),
            operands(dtype, queries=3, keys=520, heads=5, shared=1),
        ),
        "cache": (cached, (*step, torch.tensor(400))),
        "nearly_empty_cache": (cached, (*step, torch.tensor(2))),
        "empty_cache": (cached, (*step, torch.tensor(-1))),
    }


def with_gradients(causal=False):
    """The operations that a dump of a training step has."""

    def both_ways(q, k, v, grad, mask=None):
        forward = aten._scaled_dot_product_flash_attention_for_cpu
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        out, total = forward(q, k, v, 0.0, causal, attn_mask=mask)
        return out, total, *backward(grad, q, k, v, out, total, 0.0, causal, attn_mask=mask)

    return both_ways


def gradient_cases(dtype, length=150):
    def with_grad(**sizes):
        q, k, v = operands(dtype, **{"queries": length, "keys": length} | sizes)
        return q, k, v, torch.randn_like(q)

    bias = torch.randn(length - 9, length + 5).masked_fill(torch.rand(length + 5) > 0.8, -math.inf)
    bias[3] = -math.inf
    return {
        "full": (with_gradients(), with_grad(depth=24)),
        "causal_grouped": (with_gradients(causal=True), with_grad(heads=2, shared=1)),
        "with_bias": (with_gradients(), (*with_grad(queries=length - 9, keys=length + 5), bias.to(dtype))),
    }


def large_cases(dtype):
    """Real heads; and more blocks than an H100 has processors, which also gives a warp of mma 32 rows."""

    def as_tokens(q, k, v, rest):
        return causal(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2) + rest

    by_token = [torch.randn(2, 131, 2, 64).to(dtype) for _ in range(3)]
    return {
        "many_blocks": (causal, operands(dtype, queries=380, keys=380, heads=46, shared=2)),
        "head_128": (sdpa, operands(dtype, queries=100, keys=270, depth=128)),
        "head_80": (causal, operands(dtype, queries=140, keys=140, depth=80, width=40)),
        "head_256": (sdpa, operands(dtype, queries=70, keys=70, depth=256)),
        "by_token": (as_tokens, (*by_token, torch.randn(2, 131, 128).to(dtype))),
        "bias": (sdpa, (*operands(dtype, queries=90, keys=201, depth=64), torch.randn(90, 201).to(dtype))),
        "transposed": (lambda q, k, v: sdpa(q, k.mT, v.mT), operands(dtype, 72, 80, depth=80)),
    }
