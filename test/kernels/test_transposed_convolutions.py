"""Transposed convolutions whose phases have different taps, and so are woven from several convolutions."""

import random

import pytest
import torch
from torch import nn
from torch.export import Dim


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 10))])
def test_phases_match_eager(matches_eager, each_target, seed):
    torch.manual_seed(seed)
    pick = random.Random(seed)
    rank, stride, groups = pick.choice([1, 2, 2]), pick.choice([2, 2, 3]), pick.choice([1, 1, 2])
    layer = (nn.ConvTranspose1d, nn.ConvTranspose2d)[rank - 1](
        *(groups * pick.choice([3, 16, 21]) for _ in range(2)),
        *(stride + 1, stride, pick.randrange(2), pick.randrange(stride), groups),
    )
    x, other = (torch.randn(2, layer.in_channels, *[side] * rank) for side in (9, 14))
    sizes = {"dynamic_shapes": (dict.fromkeys(range(2, 2 + rank), Dim.AUTO),), "also": [(other,)]}
    model = nn.Sequential(layer, nn.ReLU())
    matches_eager(model, x, target=each_target, threads=None, **(sizes if seed % 2 else {}))
