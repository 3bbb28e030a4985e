"""Each pass gives eager's numbers on a really exported model, and so does leaving it out."""

import math

import pytest
import torch
from torch import nn

import fxkiln
from fxkiln.pipelines import stages

OPTIONAL = stages.optional_passes()
MERGING = ("inline-maps", "fuse-nodes")


class Decomposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(24, 24)
        self.conv = nn.Conv2d(16, 16, 3, padding=1)

    def forward(self, x, image):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        x = (x - mean) * torch.rsqrt(variance + 1e-5)
        x = (self.linear(x) * 1 + 0).t().t().double().float()
        exact = x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        gpt = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        bloom = x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))
        scores = exact @ gpt.t()
        powers = (scores - scores.amax(-1, keepdim=True)).exp()
        attended = powers / powers.sum(-1, keepdim=True) @ bloom
        scaled = torch.addmm(torch.full((24,), math.nan), x, self.linear.weight, beta=0, alpha=3)
        return attended, scaled + torch.full((2, 24), 3.0)[1], self.conv(image).relu()


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, inputs = Decomposed(), (torch.randn(7, 24) + 3, torch.randn(1, 16, 24, 24))
    with torch.no_grad():
        return fxkiln.capture(model, inputs), inputs, model(*inputs)


def test_every_fusion_fires_and_survives_to_the_kernels(case, assert_close):
    graph, inputs, want = case
    module = graph.lower().compile().load()
    assert_close(module(*inputs), want)
    rules = sorted(rewrite.rule for rewrite in module.report.fused if rewrite.pass_name not in MERGING)
    assert rules == ["attention", "gelu", "gelu", "gelu", "layer_norm", "softmax"]
    assert {"attention", "winograd"} <= {dispatch.kind for dispatch in module.report.dispatches}


@pytest.mark.parametrize("skip", [OPTIONAL, OPTIONAL[0::2], OPTIONAL[1::2]])
def test_optional_passes_can_be_left_out(case, assert_close, skip):
    graph, inputs, want = case
    module = graph.lower(skip=skip).compile().load()
    assert_close(module(*inputs), want)
    assert not {rewrite.pass_name for rewrite in module.report.fused} & set(skip)


def test_a_required_pass_cannot_be_left_out(case):
    with pytest.raises(fxkiln.UsageError, match="cannot be skipped"):
        case[0].lower(skip=["decompose-addmm"])


def sparse_step(table, tokens, gradient):
    looked_up = table[tokens]
    table.add_(torch.zeros_like(table).index_put([tokens], gradient, accumulate=True), alpha=-0.5)
    return looked_up


def decayed_step(table, tokens, gradient):
    table.mul_(0.5).add_(torch.zeros_like(table).index_put([tokens], gradient, accumulate=True))


def step_that_keeps_the_old_table(table, tokens, gradient):
    old = table.clone()
    sparse_step(table, tokens, gradient)
    return old.t() @ table


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("step", [sparse_step, decayed_step, step_that_keeps_the_old_table])
def test_a_table_is_updated_only_where_its_gradient_reaches(matches_eager, request, target, step):
    def arguments():
        return torch.randn(400, 19), torch.randint(-5, 5, (2, 11)), torch.randn(2, 11, 19)

    target = request.getfixturevalue(target) if target == "vulkan" else target
    module = matches_eager(step, *arguments(), also=[arguments(), arguments()], target=target)
    table, tokens, gradient = arguments()
    moved = sum(dispatch.bytes_moved for dispatch in module.report.dispatches)
    assert (moved < table.nbytes) == (step is sparse_step)

    before, tokens[1, 3] = table.clone(), 400
    with pytest.raises(fxkiln.CallError, match="out of range"):
        module(table, tokens, gradient)
    assert torch.equal(table, before)
