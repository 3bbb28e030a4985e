"""Models that hold their weights as bytes are recognised by structure, and those are not widened at load."""

import pytest
import torch
from narrow_cases import Narrowing, rounded_activations
from torch import nn
from torch.nn import functional as F

import fxkiln


class Quantised(nn.Module):
    """A scale for each column, before and after the product; one for each group; and a zero point."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("whole", torch.randint(-128, 128, (21, 64), dtype=torch.int8))
        self.register_buffer("filters", torch.randint(-128, 128, (9, 20, 2, 3), dtype=torch.int8))
        self.register_buffer("zeros", torch.randint(-9, 9, (21, 1), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(21, 2))

    def forward(self, x, image):
        whole, scale = self.whole.to(x.dtype), self.scales[:, :1].to(x.dtype)
        grouped = (whole.view(21, 2, 32) * self.scales[..., None]).flatten(1)
        return (
            F.linear(x, whole * scale),
            F.linear(x[:1], grouped),
            F.conv2d(image, self.filters.to(x.dtype) * 0.01),
            x @ whole.t() * scale.t(),
            F.linear(x, (whole - self.zeros) * scale),
        )


def inputs():
    return torch.randn(7, 64), torch.randn(1, 20, 4, 5)


def test_the_kernels_decode_them(matches_eager):
    report = matches_eager(Quantised(), *inputs()).report
    assert [each.precision for each in report.narrowed] == ["int8"] * 5
    assert max((each.bytes_moved for each in report.dispatches if each.at_load), default=0) < 21 * 64


@pytest.mark.slow
def test_on_a_gpu(matches_eager, each_gpu):
    report = matches_eager(Quantised(), *inputs(), target=each_gpu).report
    assert max((each.bytes_moved for each in report.dispatches if each.at_load), default=0) < 21 * 64


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(gpu, marks=pytest.mark.slow) for gpu in ("cuda", "vulkan"))]
)
def test_with_a_precision_they_reach_the_kernels_of_whole_numbers(assert_close, request, target):
    model, (x, image) = Quantised(), inputs()
    target = target if target == "cpu" else request.getfixturevalue(target)
    module = fxkiln.compile(model, (x, image), precision="int8", target=target)
    assert [bool(each.reason) for each in module.report.narrowed] == [False] * 5
    int8 = Narrowing("int8", target, beside_group_scales=True)
    rounded = rounded_activations(x, int8), rounded_activations(image.movedim(1, -1), int8).movedim(-1, 1)
    *want, shifted = model(*rounded)
    # A zero point multiplies the sum of the activations as they were before rounding.
    shifted -= (x - rounded[0]).sum(1, keepdim=True) * (model.zeros * model.scales[:, :1]).t()
    assert_close(module(x, image), [each.float() for each in (*want, shifted)], 1e-5)


def test_the_report_says_when_one_is_widened():
    class Codebook(Quantised):
        def forward(self, x):
            return F.linear(x, self.whole.float().sin())

    (layer,) = fxkiln.capture(Codebook(), inputs()[:1]).lower().report.not_narrowed
    assert "widened at load" in layer.reason
