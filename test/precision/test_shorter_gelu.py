"""A GELU whose result is only ever rounded takes fewer instructions, and any other stays as it was."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxkiln

slow = pytest.mark.slow
LIMITS = {"none": 3e-6, "tanh": 1.5e-5}


class Probes(nn.Module):
    """Each product picks out its own operand, so the results are the activations in bf16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(16), requires_grad=False)

    def forward(self, x):
        return [F.linear(F.gelu(x, approximate=form), self.weight) for form in LIMITS]


@pytest.mark.parametrize("target", ["cpu", *(pytest.param(gpu, marks=slow) for gpu in ("cuda", "vulkan"))])
def test_it_is_within_its_limit_before_rounding(request, target):
    sizes = torch.cat([torch.linspace(0, 9, 8000), torch.logspace(-30, 38, 1600)])
    special = torch.tensor([math.nan, math.inf, -math.inf])[:, None] * torch.ones(16)
    x = torch.cat([sizes.view(-1, 16), -sizes.view(-1, 16), special])
    target = target if target == "cpu" else request.getfixturevalue(target)
    results = fxkiln.compile(Probes(), (x,), precision="bf16", target=target)(x)
    for got, (form, limit) in zip(results, LIMITS.items(), strict=True):
        assert got[-3:].isnan().all()
        want, slack = F.gelu(x[:-3].double(), approximate=form), limit * x[:-3].abs().clamp(max=1)
        slack += 3e-7 * want.abs()
        assert ((want - slack).bfloat16() <= got[:-3]).all() and (got[:-3] <= (want + slack).bfloat16()).all()
        assert not got[:-3][x[:-3] < -8].any()


class Readers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))

    def forward(self, x):
        plain, gated, returned, normalised, kept = (F.gelu(x + n) for n in range(5))
        operands = plain, gated * x, returned, F.layer_norm(normalised, (32,)), kept
        return returned, [layer(each) for layer, each in zip(self.layers, operands, strict=True)]


def test_only_a_gelu_that_nothing_sees_unrounded_is_shortened():
    graph = fxkiln.capture(Readers(), (torch.randn(8, 32),))

    def count(**options):
        passes = graph.lower(**options).report.passes
        return sum(each.applied.get("shorter GELU", 0) for each in passes)

    assert (count(), count(precision="int8"), count(precision="int8", keep_f32=["linear_4"])) == (0, 3, 2)
