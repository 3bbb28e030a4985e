"""Depthwise and narrowly grouped convolutions, and accesses at fixed patterns of lanes, against eager."""

import math
import random

import pytest
import torch
from kernel_cases import SEEDS
from torch.nn import functional as F

from fxkiln.passes.cpu.patterns import runs_of
from fxkiln.passes.loops.index import Var

EPILOGUES = (
    lambda y: y,
    F.silu,
    lambda y: (y + y.flip(1), y.relu()),
    lambda y: y.movedim(1, -1).contiguous(),
)


def grouped(pick):
    rank, width = pick.choice([1, 2, 2, 2, 3]), pick.choice([1, 1, 1, 2, 3, 4, 8])
    groups = pick.choice([5, 13, 16, 300 // width])
    window = [pick.choice([1, 2, 3, 3, 5, 9] if rank < 3 else [1, 3]) for _ in range(rank)]
    dilation = pick.choice([1, 1, 2])
    options = {"stride": pick.choice([1, 1, 2]), "dilation": dilation, "groups": groups}
    padding = [pick.choice([0, size // 2, size]) for size in window]
    space = [dilation * size + pick.randrange((60, 14, 3)[rank - 1]) for size in window]
    dtype = pick.choice([torch.float32] * 3 + [torch.float16, torch.float64])
    x = torch.randn(pick.choice([1, 2]), *space, groups * width)
    x.view(-1)[pick.randrange(x.numel())] = pick.choice([0, math.nan, math.inf])
    w = torch.randn(groups * width * pick.choice([1, 1, 1, 2]), width, *window) / 4
    before = pick.choice(
        [lambda x: x, torch.relu, lambda x: F.pad(x, (0, 1)), lambda x: x.flip(1), torch.Tensor.contiguous]
    )
    convolve, after = (F.conv1d, F.conv2d, F.conv3d)[rank - 1], pick.choice(EPILOGUES)

    def function(x, w):
        return after(convolve(before(x.movedim(-1, 1)), w, padding=padding, **options))

    return function, (x.to(dtype), w.to(dtype))


def patterned(pick):
    step, length = pick.choice([2, 3, 4]), pick.choice([5, 16, 37, 70])
    x = (torch.randn(3, step * length) * 20).to(pick.choice([torch.float32, torch.int64, torch.int8]))

    def function(x):
        parts = x.unflatten(1, (step, length))
        return (
            x[:, step - 1 :: step] + 1,
            x.flip(1) + 1,
            x.roll(step, 1) + 1,
            x[:, 1:].flatten()[3:] + 1,
            F.pad(x[None], (2, 3, 1, 2), "reflect"),
            x.repeat_interleave(step, 1) + 1,
            parts.transpose(1, 2).flatten(1) + 1,
            F.pad(x, (3, 4))[:, ::step] + 1,
            x.unflatten(1, (length, step)).transpose(1, 2).flatten(1) + 1,
        )

    return function, (x,)


@pytest.mark.parametrize("generator", [grouped, patterned])
def test_random_programs(check_cases, generator):
    seeds = SEEDS if generator is grouped else SEEDS[::4]
    check_cases({f"case{seed}": generator(random.Random(seed)) for seed in seeds})


def test_dynamic_sizes_and_a_large_window(matches_eager):
    mix, narrow, large = torch.randn(24, 24, 1, 1) / 5, torch.randn(24, 4, 3, 3), torch.randn(24, 1, 9, 11)

    def block(x):
        y = F.conv2d(F.conv2d(x, mix).relu(), narrow, padding=1, groups=6)
        return F.conv2d(y, large, padding=(4, 5), groups=24), F.conv2d(y, large[..., :2, :2], groups=24)

    sizes = {axis: torch.export.Dim(f"size{axis}", min=3) for axis in (2, 3)}
    others = [(torch.randn(1, 24, *space),) for space in ((3, 3), (4, 41), (17, 8))]
    module = matches_eager(block, torch.randn(1, 24, 12, 20), also=others, dynamic_shapes=(sizes,))
    assert [dispatch.kind for dispatch in module.report.dispatches].count("depthwise") == 3


@pytest.mark.parametrize("is_exact", [False, True])
def test_runs_hold_each_lanes_element_and_touch_nothing_outside(is_exact):
    pick = random.Random(0)
    for _ in range(200):
        count, a, b, divisor = (
            pick.randrange(2, 17),
            *(pick.randrange(-4, 30) for _ in "ab"),
            pick.randrange(1, 5),
        )
        lane = Var("lane", count)
        wanted = [7 + a * (n // divisor) + b * (n % divisor) for n in range(count)]
        runs = runs_of(7 + a * (lane.index // divisor) + b * (lane.index % divisor), lane, 16, is_exact)
        if runs is None:
            continue
        held = [(n, r.start.static + at) for r in runs for n, at in enumerate(r.places) if at is not None]
        touched = {r.start.static + n for r in runs for n in range(16) if r.is_touched[n]}
        assert sorted(held) == list(enumerate(wanted))
        assert set(wanted) <= touched <= set(wanted if is_exact else range(min(wanted), max(wanted) + 1))
