"""Loads that must keep their address, and stay inside their guard, when nodes and loops are merged."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F


def masked_rows_zeroed(q, k, v, mask):
    return (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1).masked_fill(~mask, 0) @ v


def programs():
    torch.manual_seed(0)
    x, square, heads = torch.randn(3, 15, 20), torch.randn(8, 8), torch.randn(3, 2, 8, 16)
    return {
        "sum_of_a_transpose": (lambda x: x.mT.sum(), x + 1),
        "padded_sum": (lambda x: F.pad(x.mT + x.mT.sum(), [2, -1, 1, -1]), x),
        "reshape_across_axes": (lambda x: x.reshape(10, 6) + 1, torch.randn(5, 3, 4)),
        "scan_of_a_reshape": (lambda x: x.reshape(10, 6, 2).cumsum(2), torch.randn(5, 3, 4, 2)),
        "gather_by_a_product": (lambda x, w: x.gather(0, ((x @ w) > 0).long()), square, square.T.clone()),
        "padded_scores": (
            lambda q, k, v: F.pad(q @ k.T, (0, 20_000), value=-math.inf).softmax(-1) @ v,
            *(torch.randn(8, 256) / 16, torch.randn(8, 256), torch.randn(20_008, 2)),
        ),
        "concatenated_scores": (
            lambda q, k, v, sink: torch.cat([sink, q @ k.T], 1).softmax(-1) @ v,
            *(heads[0, 0], heads[1, 0], torch.randn(16, 4), square),
        ),
        "masked_rows_zeroed": (masked_rows_zeroed, *heads, torch.ones(8, 8, dtype=torch.bool).tril(-1)),
    }


@pytest.mark.parametrize("name", programs())
def test_programs(name, each_target, declared_bounds, matches_eager):
    matches_eager(*programs()[name], target=each_target, threads=None)


def test_attention_over_no_keys(each_target, matches_eager):
    def attend(q, k, v):
        return (q @ k[:, 1:].mT).softmax(-1) @ v[:, 1:]

    (q, k), n = torch.randn(2, 2, 8, 16), Dim("n")
    options = {"dynamic_shapes": ({}, {1: n}, {1: n}), "target": each_target, "threads": None}
    matches_eager(attend, q, k, k, also=[(q, k[:, :1], k[:, :1])], **options)


def test_a_part_that_is_empty_in_one_call(each_target, declared_bounds, matches_eager):
    x = torch.randn(5, 4, dtype=torch.float64)
    options = {"dynamic_shapes": ({0: Dim("n")},), "target": each_target, "threads": None}
    matches_eager(lambda x: F.pad(x[1:].cumsum(1), (0, 0, 1, 1)), x, also=[(x[:1],)], **options)
