"""Attention on bf16 operands, which a CPU with a bf16 dot product multiplies two at a time."""

import math
import random

import pytest
import torch
from attention_cases import causal, large_cases, masked_cases, operands, sdpa
from torch.export import Dim

import fxkiln

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))])
def test_odd_sizes_and_layouts(check_cases, seed):
    pick = random.Random(seed).randint

    def drawn(most_keys):
        return operands(BF16, pick(16, 90), pick(1, most_keys), 2, depth=pick(1, 70), width=pick(1, 70))

    q, k, v = drawn(200)
    check_cases(
        {
            "plain": (sdpa, drawn(1200)),
            "causal": (causal, drawn(200)),
            "columns": (lambda q, k, v: sdpa(q, k.mT, v.mT), (q, k.mT.contiguous(), v.mT.contiguous())),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("cases", [masked_cases, large_cases])
def test_every_mask(check_cases, cases):
    check_cases(cases(BF16))


def test_dynamic_sizes_and_hidden_nans(assert_close):
    def attend(q, k, v):
        hidden = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
        return sdpa(q, k, v, torch.where(hidden, -math.inf, 0).to(q.dtype))

    sizes = {2: Dim("queries")}, {2: (keys := Dim("keys"))}, {2: keys}
    module = fxkiln.compile(attend, operands(BF16), dynamic_shapes=sizes)
    calls = [operands(BF16, *counts) for counts in ((1, 1), (7, 33), (150, 1025), *[(20, 150)] * 4)]
    # In each half of a word, among the keys and among the values.
    for (_, _, v), place in zip(calls[3:5], (148, 149), strict=True):
        v[..., place, 3] = math.nan
    for (_, k, _), place in zip(calls[5:], (4, 5), strict=True):
        k[..., 149, place] = math.nan
    for call in calls:
        assert_close(module(*call), attend(*(x.float() for x in call)).to(BF16), 2e-2)


@pytest.mark.parametrize(
    ("attend", "kind"),
    [
        (sdpa, "attention_bf16"),
        (lambda q, k, v: sdpa(q.float(), k.float(), v.float()), "attention"),
        (lambda q, k, v: sdpa(q.float() * 0.3, k.float() + 1, v.float()).to(BF16), "attention"),
    ],
)
def test_only_what_the_source_rounds_is_rounded(attend, kind):
    lowered = fxkiln.capture(attend, operands(BF16)).lower("cpu:znver4")
    assert lowered.report.dispatches[-1].kind == kind
