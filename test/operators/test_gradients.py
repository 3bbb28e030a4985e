"""Backward operations as a dump of a backward graph has them, against eager's own kernels."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.fx.experimental.proxy_tensor import make_fx

import fxkiln


@pytest.fixture
def check(assert_close):
    def compare(forward, *arguments, target="cpu"):
        """`forward` gives several results, and each has its own gradients."""

        def gradients(*given):
            given = [x.detach().requires_grad_(x.is_floating_point()) for x in given]
            leaves, found = [x for x in given if x.requires_grad], []
            for y in forward(*given):
                seed = torch.arange(y.numel()).view(y.shape).sin().to(y.dtype)
                found += [g for g in torch.autograd.grad(y, leaves, seed, allow_unused=True) if g is not None]
            return found

        graph = make_fx(gradients)(*arguments)
        assert any("backward" in str(node.target) for node in graph.graph.nodes)
        assert_close(list(fxkiln.compile(graph, arguments, target=target)(*arguments)), gradients(*arguments))

    return compare


RESIZES = [
    (1, {"mode": "linear"}),
    (1, {"mode": "nearest"}),
    (2, {"mode": "nearest"}),
    (2, {"mode": "nearest-exact"}),
    (2, {"mode": "bilinear"}),
    (2, {"mode": "bilinear", "align_corners": True}),
    (2, {"mode": "bicubic"}),
    (2, {"mode": "bilinear", "antialias": True}),
    (2, {"mode": "bicubic", "antialias": True}),
    (3, {"mode": "trilinear"}),
    (3, {"mode": "nearest-exact"}),
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))])
def test_resizing(seed, check):
    draw, images, calls = random.Random(seed), [], []
    for rank, options in RESIZES:
        images.append(randn(2, 2, *(draw.randint(3, 9) for _ in range(rank))))
        sizes = {"size": [draw.randint(1, 14) for _ in range(rank)]}
        factors = {"scale_factor": [draw.choice([0.4, 0.8, 1.05, 1.7, 2, 2.1, 3]) for _ in range(rank)]}
        calls.append(options | draw.choice([sizes, factors]))
    check(lambda *xs: [F.interpolate(x, **call) for x, call in zip(xs, calls, strict=True)], *images)


def test_a_factor_that_keeps_the_size(check):
    def resized(x):
        calls = [options for rank, options in RESIZES if rank == 2]
        return [F.interpolate(x, scale_factor=by, **call) for by in (1.1, (1.1, 2.1)) for call in calls]

    check(resized, randn(1, 2, 6, 7))


@pytest.mark.parametrize(
    "mode", ["bilinear", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("nearest", "bicubic"))]
)
def test_sampling_on_a_grid(mode, check):
    settings = list(itertools.product(["zeros", "border", "reflection"], [False, True]))
    check(
        lambda x, grid: [F.grid_sample(x, grid, mode, *setting) for setting in settings],
        *(randn(2, 3, 5, 6), 1.5 * randn(2, 4, 7, 2)),
    )


@pytest.mark.slow
def test_sampling_a_volume(check):
    check(
        lambda x, grid: [F.grid_sample(x, grid, "bilinear", pad, False) for pad in ("zeros", "reflection")],
        *(randn(2, 2, 3, 1, 5), randn(2, 3, 2, 4, 3)),
    )


def test_bags_with_an_empty_one_and_padding(check):
    def bags(table, weights, indices, offsets):
        settings = [{"mode": "sum", "per_sample_weights": weights}, {"mode": "mean"}, {"mode": "max"}]
        return [
            F.embedding_bag(indices, table, offsets, padding_idx=padding, **setting)
            for setting in settings
            for padding in (None, 3)
        ]

    check(bags, randn(9, 5), randn(8), torch.tensor([1, 3, 1, 8, 3, 0, 2, 1]), torch.tensor([0, 4, 4, 5]))


def test_distances_of_which_some_are_zero(check):
    x, powers = randn(2, 5, 3), (0, 0.5, 1, 1.5, 2, 3, math.inf)
    x[0, 1] = x[0, 0]
    check(
        lambda x, y: [d for p in powers for d in (torch.cdist(x, y, p), F.pdist(x[0], p))],
        *(x, torch.cat([x[:1, :2], randn(1, 2, 3)], 1)),
    )


def test_each_kind_on_each_target(each_target, check):
    def results(x, grid, indices):
        return [
            F.pad(x, [2, 1, -1, 3], "replicate"),
            F.interpolate(x, (7, 4), mode="bilinear"),
            F.grid_sample(x, grid, align_corners=False),
            F.embedding_bag(indices, x[0, 0]),
            torch.cdist(x[0], x[1], 1),
        ]

    check(results, randn(2, 3, 5, 6), randn(2, 4, 3, 2), torch.randint(5, (3, 4)), target=each_target)


def test_a_nan_in_an_antialiased_gradient_reaches_only_its_own_window(assert_close):
    def backward(grad):
        return torch.ops.aten._upsample_bilinear2d_aa_backward(grad, [4, 5], [1, 1, 11, 13], False)

    grad = randn(1, 1, 4, 5)
    grad[0, 0, 1, 2] = math.nan
    assert_close(fxkiln.compile(backward, (grad,))(grad), backward(grad))
