"""Kernels that read one layout and write another, on images large enough to be turned by blocks."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import SEEDS
from torch import nn, randn
from torch.export import Dim

import fxkiln


def last_layer(draw, channels):
    filters = draw.choice([3, 16, 24, 40])
    return draw.choice(
        [
            lambda: nn.Conv2d(channels, filters, 1),
            lambda: nn.Conv2d(channels, max(filters, 16), 3, padding=draw.randint(0, 1)),
            lambda: nn.Conv2d(channels, filters, (draw.randint(1, 3), 5), draw.randint(1, 2), 1),
            lambda: nn.Conv2d(channels, 2 * filters, 3, padding=1, groups=2),
            lambda: nn.Conv2d(channels, channels, 3, padding=1, groups=channels),
            lambda: nn.MaxPool2d(3, draw.randint(1, 2), 1),
            lambda: nn.AvgPool2d(2),
            lambda: nn.ZeroPad2d((2, 1, 0, 3)),
        ]
    )()


class Heads(nn.Module):
    """Each reads a channels-first argument or a channels-last intermediate, and makes a result."""

    def __init__(self, draw, channels):
        super().__init__()
        self.stem = nn.Conv2d(channels, channels, 1)
        self.heads = nn.ModuleList(last_layer(draw, channels) for _ in range(5))

    def forward(self, x):
        y = self.stem(x)
        return [head(y if n % 2 else x) for n, head in enumerate(self.heads)]


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_channels_first_images(seed, matches_eager):
    draw = random.Random(seed)
    channels = draw.choice([10, 16, 36])
    images = [
        randn(draw.randint(1, 3), channels, draw.randint(8, 24), draw.randint(17, 150)) for _ in range(2)
    ]
    options = {"also": [images[1:]], "dynamic_shapes": ({0: Dim("n"), 2: Dim("h"), 3: Dim("w")},)}
    matches_eager(Heads(draw, channels), images[0], **(options if seed % 3 == 2 else {}))


def test_a_nan_stays_in_its_windows_in_a_run_of_winograd_tiles(matches_eager):
    x = randn(2, 16, 13, 75)
    x[1, 3, 6, 41], x[0, 0, 12, 74] = math.nan, math.inf
    run = matches_eager(nn.Conv2d(16, 20, 3, padding=1), x)
    assert "winograd" in [dispatch.kind for dispatch in run.report.dispatches]


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_batch_of_narrow_results_is_its_images_in_turn(precision, assert_close):
    layer, x = nn.Conv2d(32, 72, 3, 2), randn(3, 32, 27, 31)
    whole, single = (fxkiln.compile(layer, (each,), precision=precision) for each in (x, x[:1]))
    assert_close(whole(x), torch.cat([single(image[None]) for image in x]), 1e-6)


def test_quarter_turns(matches_eager):
    matches_eager(lambda x, y: (x.rot90() * 2, x.rot90(3), x.rot90() + y), randn(150, 37), randn(37, 150))


def joined(x, y, z):
    return torch.cat([x, y[:, 1], z.flatten(), y[:, 0], *z[:9]]), F.pad(x, (3000, 5))


def test_long_concatenations(matches_eager):
    matches_eager(joined, randn(5000), randn(2047, 2), randn(11, 301))


def test_long_concatenations_of_any_lengths(matches_eager):
    calls = [
        (randn(a), randn(b, 2), randn(11, c)) for a, b, c in ((5000, 2047, 301), (1, 1, 1), (2048, 9001, 2))
    ]
    sizes = {0: Dim("a")}, {0: Dim("b")}, {1: Dim("c")}
    matches_eager(joined, *calls[0], also=calls[1:], dynamic_shapes=sizes)


def test_a_weight_on_the_left_with_as_many_rows_as_each_image_has_pixels(matches_eager):
    weight = randn(128, 20)
    matches_eager(lambda x: torch.bmm(weight.expand(3, -1, -1), x), randn(3, 20, 128))
