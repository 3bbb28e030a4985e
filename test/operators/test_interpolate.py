"""`interpolate` picks the pixels that eager's CPU kernels pick, at static and at dynamic sizes."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import fxkiln

MODES = [
    *({"mode": mode} for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")),
    {"mode": "bilinear", "antialias": True},
    pytest.param({"mode": "lanczos", "antialias": True}, marks=pytest.mark.slow),
    pytest.param({"mode": "bilinear", "align_corners": True}, marks=pytest.mark.slow),
    pytest.param({"mode": "bicubic", "align_corners": True, "antialias": True}, marks=pytest.mark.slow),
]
ANY_SIZE = ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


def image(*shape):
    x = torch.randn(shape)
    x.view(-1)[x.numel() // 3] = math.nan
    return x


@pytest.mark.parametrize("options", MODES, ids=lambda options: "-".join(map(str, options.values())))
def test_one_graph_at_many_sizes(options, assert_close):
    def resize(x):
        return [
            F.interpolate(x, **size, **options)
            for size in ({"scale_factor": (2.05, 1.04)}, {"size": (41, 9)})
        ]

    graph, draw = fxkiln.capture(resize, (image(1, 2, 30, 31),), dynamic_shapes=ANY_SIZE), random.Random(0)
    for size in [(19, 19), (2, 9), (41, 70), *((draw.randint(2, 90), draw.randint(2, 90)) for _ in range(8))]:
        x = image(1, 2, *size)
        assert_close(graph.evaluate([x]).outputs, resize(x))


@pytest.mark.parametrize("sizes", [None, ANY_SIZE], ids=["static", "dynamic"])
def test_bytes_are_resized_in_fixed_point(sizes, assert_close):
    def resize(x):
        return F.interpolate(x, (33, 17), mode="bicubic"), F.interpolate(
            x, (9, 41), mode="bilinear", antialias=True
        )

    x = torch.randint(256, (1, 3, 20, 30), dtype=torch.uint8)
    assert_close(fxkiln.capture(resize, (x,), dynamic_shapes=sizes).evaluate([x]).outputs, resize(x))


def kinds(x):
    last = x.contiguous(memory_format=torch.channels_last)
    return (
        *(F.interpolate(x[:, :, 0, :2], size=size, mode="nearest-exact") for size in (41, 47, 55)),
        *(F.interpolate(each, scale_factor=(2.05, 7.3)) for each in (x, last)),
        F.interpolate(x, scale_factor=2.05),
        F.interpolate((x > 0).byte() * 200, size=(7, 30), mode="bilinear"),
        F.interpolate(x[None], scale_factor=1.03, mode="trilinear"),
        F.interpolate(x, size=(7, 30), mode="bicubic", antialias=True),
    )


def test_static_sizes(assert_close):
    x = image(1, 4, 19, 19)
    assert_close(fxkiln.capture(kinds, (x,)).evaluate([x]).outputs, kinds(x))


@pytest.mark.slow
def test_static_sizes_on_each_target(matches_eager, each_target):
    matches_eager(kinds, image(1, 4, 19, 19), target=each_target)


@pytest.mark.slow
def test_dynamic_sizes_on_each_target(matches_eager, each_target):
    def resize(x):
        nearest = F.interpolate(x, size=(41, 90), mode="nearest-exact")
        return nearest, F.interpolate(x, scale_factor=(0.7, 0.8), mode="bilinear", antialias=True)

    others = [(image(1, 2, *size),) for size in ((90, 5), (2, 45), (170, 11))]
    matches_eager(resize, image(1, 2, 30, 31), also=others, dynamic_shapes=ANY_SIZE, target=each_target)


@pytest.mark.parametrize("target", ["vulkan:mobile", "vulkan:portable"])
def test_dynamic_sizes_need_no_f64(target):
    def resize(x):
        return F.interpolate(x, scale_factor=2), F.interpolate(x, size=(9, 7), mode="bilinear")

    assert (
        "f64"
        not in fxkiln.capture(resize, (image(1, 2, 12, 17),), dynamic_shapes=ANY_SIZE).lower(target).mlir
    )


@pytest.mark.slow
def test_a_training_step_resizes_as_eager_does(assert_close):
    def loss(model, x):
        y = F.interpolate(model(x), scale_factor=2.05)
        return F.interpolate(y, size=(3, 4), mode="bilinear", antialias=True).square().sum()

    model, x = nn.Conv2d(1, 1, 1), torch.randn(2, 1, 9, 9)
    want = loss(model, x)
    updated = model.weight - torch.autograd.grad(want, model.weight)[0]
    step = fxkiln.compile_step(model, loss, torch.optim.SGD(model.parameters(), lr=1), x)
    assert_close((step(x), step.state_dict()["weight"]), (want, updated))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torch_compile_resizes_as_eager_does(dynamic, assert_close):
    def resize(x):
        return F.interpolate(x, scale_factor=2.05)

    run = torch.compile(resize, backend="fxkiln", dynamic=dynamic, options={"fallback": False})
    x = torch.randn(2, 2, 19, 19, requires_grad=dynamic)
    assert_close(got := run(x), want := resize(x))
    if dynamic:
        assert_close(torch.autograd.grad(got.sum(), x), torch.autograd.grad(want.sum(), x))


@pytest.mark.slow
def test_fractional_pooling_picks_eagers_windows(matches_eager):
    def program(image, volume, samples):
        options = {"output_ratio": 0.6, "return_indices": True}
        return (
            F.fractional_max_pool2d(image, (2, 3), **options, _random_samples=samples[..., :2]),
            F.fractional_max_pool3d(volume, 2, **options, _random_samples=samples[:1]),
        )

    matches_eager(program, torch.randn(2, 3, 11, 17), torch.randn(3, 7, 9, 12), torch.rand(2, 3, 3))
