"""Attention with few queries reads its keys where they lie, on the CPU."""

import random

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import fxkiln


def attend(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k.float(), v.float(), mask, enable_gqa=True)


@pytest.mark.parametrize("seed", range(6))
def test_any_heads_sizes_and_masks(matches_eager, seed):
    draw = random.Random(seed)
    heads, group, queries = draw.choice([1, 3]), [1, 3, 7, 2, 5, 4][seed], [1, 1, 1, 3, 2, 4][seed]
    depth, width = [(64, 64), (80, 48), (8, 12), (16, 160), (32, 32), (24, 24)][seed]
    dtype = [torch.float32, torch.float16, torch.bfloat16][seed % 3]

    def arguments(keys):
        torch.manual_seed(keys)
        k, v = (torch.randn(2, heads, keys, size).to(dtype) for size in (depth, width))
        mask = torch.rand(2, 1, queries, keys) < 0.7
        mask[0, 0, 0, : keys // 2 + 1] = False
        if keys == 17:
            v[1, 0, 16, 0], k[0, 0, 13, 1], mask[..., 13] = torch.nan, torch.nan, True
        return torch.randn(2, heads * group, queries, depth), k, v, mask

    keys = Dim("keys")
    module = matches_eager(
        attend,
        *arguments(1100),
        also=[arguments(count) for count in (1, 17, 64, 333)],
        dynamic_shapes=(None, {2: keys}, {2: keys}, {3: keys}),
        target="cpu:x86-64-v3" if seed % 2 else "cpu",
    )
    (spreading,) = (each.applied for each in module.report.passes if each.name == "spread-attention")
    assert spreading == {"keys in parts": 1} | ({"shared keys": 1} if group > 1 else {})


def test_a_gather_of_whole_matrices_is_not_copied(each_target, matches_eager):
    def chosen(x, matrices, choices):
        return torch.bmm(x, matrices[choices])

    arguments = torch.randn(3, 5, 40), torch.randn(7, 40, 24), torch.tensor([6, 0, -1])
    module = matches_eager(chosen, *arguments, target=each_target)
    assert [each.kind for each in module.report.dispatches if each.kind not in ("guard", "check")] == [
        "matmul"
    ]
    with pytest.raises(fxkiln.CallError, match="out of range"):
        module(*arguments[:2], torch.tensor([0, 7, 0]))
