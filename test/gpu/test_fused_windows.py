"""A convolution and the windows that read it, in one kernel, at random sizes."""

import random

import pytest
import torch
from torch import nn


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 24))]
)
def test_a_convolution_and_its_windows_share_a_kernel(matches_eager, vulkan, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    channels, filters = pick.choice([3, 8]), pick.choice([5, 24, 70])
    size, stride = pick.choice([2, 3, 3, 5]), pick.choice([1, 2])
    padding = pick.randrange(size // 2 + 1)
    windows = [
        nn.Conv2d(filters, filters, size, stride, padding, groups=filters),
        nn.MaxPool2d(size, stride, padding),
        nn.AvgPool2d(size, stride, padding),
    ][seed % 3]
    model = nn.Sequential(nn.Conv2d(channels, filters, 1), nn.ReLU6(), windows, nn.Tanh())
    shape = pick.choice([1, 2]), channels, pick.randrange(9, 24), pick.randrange(9, 24)
    spoilt = torch.randn(shape)
    spoilt[0, 0, 0, -1] = torch.nan
    module = matches_eager(model, torch.randn(shape), also=[(spoilt,), (torch.randn(shape),)], target=vulkan)
    assert [each.kind for each in module.report.dispatches if not each.at_load] == ["convolution"]
