"""Each pass gives eager's numbers on a really exported model, and so does leaving it out."""

import math

import pytest
import torch
from cuda_double import control
from torch import nn
from torch.nn import functional as F

import fxkiln
from fxkiln.pipelines import stages

OPTIONAL = stages.optional_passes()
MERGING = ("inline-maps", "inline-into-rows", "fuse-nodes")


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


@pytest.mark.parametrize("skip", [OPTIONAL, OPTIONAL[0::2]])
def test_optional_passes_can_be_left_out(case, assert_close, skip):
    graph, inputs, want = case
    module = graph.lower(skip=skip).compile().load()
    assert_close(module(*inputs), want)
    assert not {rewrite.pass_name for rewrite in module.report.fused} & set(skip)


def pooled(x, w):
    return F.max_pool2d(F.conv2d(x, w), 2)


def spread(x, y):
    """The sum is read twice, so only the fusion of its readers lets it be inlined."""
    total, odds = x + 1, y.softmax(-1)
    return odds * total, odds - total


def with_residual(x, w):
    hidden = x @ w
    return (hidden + (hidden @ w).relu() @ w) @ w


def attended(q, k):
    return (q @ k.t()).softmax(-1) @ k


def windowed(q, k):
    return F.scaled_dot_product_attention(q, k, k, torch.ones(5, 150, dtype=torch.bool).tril(70))


def normalised(x):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5)


def written_softmax(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def random(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def sparse_arguments():
    return torch.randn(400, 19), torch.randint(-5, 5, (2, 11)), torch.randn(2, 11, 19)


# For each optional pass, a program that it changes, and a target that has it.
CHANGED = {
    "fold-constants": (lambda x: (x * 1 + 0).sin(), random((5, 7)), "cpu"),
    "simplify-layout": (lambda x: x.t().t().sin(), random((5, 7)), "cpu"),
    "fuse-layer-norm": (normalised, random((5, 7)), "cpu"),
    "fuse-softmax": (written_softmax, random((5, 7)), "cpu"),
    "fuse-gelu": (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), random((5, 7)), "cpu"),
    "inline-maps": (lambda x: x.exp().t() + 1, random((5, 7)), "cpu"),
    "fuse-attention": (attended, random((5, 8), (7, 8)), "cpu"),
    "sparse-updates": (lambda *values: sparse_step(*values), sparse_arguments, "cpu"),
    "slice-updates": (lambda x, row: x[3:4].copy_(row).sum(), random((20, 7), (7,)), "cpu"),
    "slide-windows": (lambda x, w: F.conv1d(x.mT, w, groups=8), random((1, 20, 8), (8, 1, 3)), "cpu"),
    "split-sorts": (lambda x: x.sort(stable=True), random((2**17,)), "cpu"),
    "split-scans": (lambda x: x.cumsum(0), random((2**15 + 5,)), "vulkan"),
    "multiply-bytes": (lambda x: torch._int_mm(*(x * 30).to(torch.int8)), random((2, 9, 9)), "cpu:x86-64-v3"),
    "winograd": (lambda x, w: F.conv2d(x, w), random((1, 32, 26, 26), (32, 32, 3, 3)), "cpu"),
    "fuse-nodes": (lambda x: (x @ x).tanh().log_softmax(-1), random((7, 7)), "cpu"),
    "inline-into-rows": (spread, random((5, 7), (5, 7)), "cpu"),
    "overwrite-residuals": (with_residual, random((2048, 130), (130, 130)), "cpu"),
    "fuse-windows": (pooled, random((1, 3, 18, 18), (32, 3, 3, 3)), "vulkan"),
    "skip-hidden-keys": (windowed, random((5, 8), (150, 8)), "vulkan"),
    "spread-attention": (attended, random((2, 8), (600, 8)), "vulkan"),
    "stage-operands": (torch.mm, lambda: torch.randn(2, 323, 323).half().unbind(), "cuda:sm_90a"),
    "group-kernels": (lambda x, y: (x.sin(), y.cos()), random((5, 7), (9,)), "vulkan"),
}


@pytest.mark.parametrize("name", OPTIONAL)
def test_each_optional_pass_on_and_off(matches_eager, request, name):
    function, arguments, target = CHANGED[name]
    target = request.getfixturevalue(target) if target == "vulkan" else target
    if target.startswith("cuda:"):
        request.getfixturevalue("cuda")
        control.exchange_setting("devices", 1)
    torch.manual_seed(0)
    on, off = (matches_eager(function, *arguments(), target=target, skip=skip) for skip in ([], [name]))
    assert any(summary.applied for summary in on.report.passes if summary.name == name)
    assert name not in [summary.name for summary in off.report.passes]


def test_a_transposed_product_with_as_many_rows_as_columns(matches_eager):
    matches_eager(LeftWeight(), torch.randn(2, 16, 4))


class LeftWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 16))

    def forward(self, x):
        return torch.bmm(self.weight.expand(2, 8, 16), x)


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
    arguments = sparse_arguments
    target = request.getfixturevalue(target) if target == "vulkan" else target
    if target.startswith("cuda:"):
        request.getfixturevalue("cuda")
    module = matches_eager(step, *arguments(), also=[arguments(), arguments()], target=target)
    table, tokens, gradient = arguments()
    moved = sum(dispatch.bytes_moved for dispatch in module.report.dispatches)
    assert (moved < table.nbytes) == (step is sparse_step)

    before, tokens[1, 3] = table.clone(), 400
    with pytest.raises(fxkiln.CallError, match="out of range"):
        module(table, tokens, gradient)
    assert torch.equal(table, before)


def test_a_slice_written_into_a_cache_costs_only_the_slice(matches_eager, each_target):
    def write(cache, layers, row, past):
        cache.narrow(1, past.shape[0], 1).copy_(row.unsqueeze(1))
        cache[:, 3:6] += cache[:, 7:10]
        layers[2, :, 100:102] = row.unsqueeze(1)
        layers[1, :, 5] -= row
        return cache[:, :12].sum(1)

    def arguments(position):
        return (
            torch.randn(2, 400, 8),
            torch.randn(3, 2, 400, 8).half(),
            torch.randn(2, 8),
            torch.ones(position),
        )

    sizes = (None, None, None, {0: torch.export.Dim("position", max=399)})
    later = [arguments(position) for position in (5, 399)]
    module = matches_eager(write, *arguments(20), also=later, dynamic_shapes=sizes, target=each_target)
    assert sum(dispatch.bytes_moved for dispatch in module.report.dispatches) < arguments(2)[0].nbytes / 4


def test_an_update_need_not_wait_for_a_later_guard(matches_eager):
    def step(cache, row, table):
        cache[3] = row
        chosen = cache[:8].sum(0).topk(2).indices
        return table[chosen], table[chosen] * 2

    arguments = torch.randn(400, 8), torch.randn(8), torch.randn(8, 4)
    for is_atomic in (True, False):
        dispatches = matches_eager(step, *arguments, atomic_updates=is_atomic).report.dispatches
        assert (sum(each.bytes_moved for each in dispatches) > arguments[0].nbytes) == is_atomic
        assert [each.kind for each in dispatches].count("guard") == 1
