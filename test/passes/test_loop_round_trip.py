"""After any pass, the text of a random program prints back as itself, and goes on to the same module."""

import os
import random

import pytest
import torch
from iree.compiler import ir
from kernel_cases import GENERATORS, draw
from round_trip import check_every_stage, resumed
from torch.export import Dim
from torch.nn import functional as F

import fxkiln
from fxkiln._stages import import_graphs
from fxkiln.pipelines import Options, parse_target, saved, stages
from fxkiln.pipelines.compilation import Compilation

SEEDS = range(*map(int, os.environ.get("FXKILN_TEST_SEEDS", "0-3").split("-")))
TARGETS = ("cpu:x86-64-v3", "cuda:sm_80", "vulkan:llvmpipe")


class Stateful(torch.nn.Module):
    """What the kernels' cases lack: a dynamic size, guards, literals, state and a mutated argument."""

    def __init__(self, pick):
        super().__init__()
        self.width = pick.choice([4, 24])
        self.linear = torch.nn.Linear(self.width, self.width)
        self.register_buffer("table", torch.randn(pick.choice([9, 900]), self.width))

    def forward(self, x, rows, columns):
        scale = torch.tensor([1.5, -0.0, float("inf"), 1e-40]).repeat(self.width // 4)
        found = self.table[rows, columns] + self.table[columns, rows % self.width]
        y = F.layer_norm(self.linear(x), [self.width]) * found.sum() + scale
        self.table.index_add_(0, rows, y.mean(0).expand(len(rows), -1))
        x.mul_(2)
        return y.view(-1), (y > 0).sum(-1) // 3, rows


def stateful(seed):
    model = Stateful(random.Random(seed))
    arguments = torch.randn(5, model.width), torch.randint(4, (3,)), torch.randint(4, (3,))
    return fxkiln.capture(model, arguments, dynamic_shapes=({0: Dim("lambda_")}, None, None))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("number", range(len(GENERATORS)), ids=[each.__name__ for each in GENERATORS])
def test_random_kernels(number, seed):
    graph = fxkiln.capture(*draw(GENERATORS[number], seed))
    pick = random.Random(100 * number + seed)
    skip = tuple(name for name in stages.optional_passes() if pick.random() < 0.15)
    target = TARGETS[(number + seed) % len(TARGETS)]
    check_every_stage(import_graphs({"main": graph}), target, Options(skip, tf32=pick.random() < 0.5))


@pytest.mark.parametrize("seed", SEEDS)
def test_state_guards_and_dynamic_sizes(seed):
    """From the first pass, with origins or without, and in a function whose name Python reserves."""
    imported = import_graphs({"class": stateful(seed)})
    check_every_stage(imported, TARGETS[seed % len(TARGETS)], origins=seed % 2 == 1, first="decompose-addmm")


def normalised_convolution(x, w):
    return torch.var_mean(F.conv2d(x, w, padding=1))


@pytest.mark.parametrize("target", TARGETS[:2])
def test_origins_never_change_the_module(target):
    graph = fxkiln.capture(normalised_convolution, (torch.randn(1, 4, 64, 64), torch.randn(16, 4, 3, 3)))
    with ir.Context(), ir.Location.unknown():
        imported = ir.Module.parse(import_graphs({"main": graph}))
        text = saved.write(
            run(Compilation(imported, parse_target(target), Options()), stages.LOOPS), origins=True
        )
        assert "aten.var_mean" in text and "aten.convolution" in text
        own, none, swapped = (resumed(text) for _ in range(3))
        for node in none.code[0].nodes:
            node.origins = ()
        for node, other in zip(swapped.code[0].nodes, reversed(own.code[0].nodes), strict=True):
            node.origins = other.origins
        assert len({saved.write(run(each)) for each in (own, none, swapped)}) == 1
    assert any(each.name == "split-reductions" and each.applied for each in own.report.passes)


def run(compilation, until=None):
    for step in compilation.remaining(until):
        compilation.run(step)
    return compilation
