"""With `chain_kernels`, the short kernels of repeated layers share launches, and give the same numbers."""

import pytest
import torch
from kernel_cases import SEEDS
from torch import nn
from torch.nn import functional as F

import fxkiln


class Layer(nn.Module):
    """It binds more buffers than one kernel may, and reads what it has just written in place."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.products = nn.ModuleList(nn.Linear(width, width) for _ in range(9))
        self.register_buffer("seen", torch.zeros(5, width))

    def forward(self, x, place):
        y = self.norm(x)
        for product in self.products:
            y = F.silu(product(y)) + y
        self.seen.index_copy_(0, place, y[:1])
        return x + (y @ self.seen.t()).softmax(1) @ self.seen / 8


class Layers(nn.Sequential):
    def forward(self, x, place):
        for layer in self:
            x = layer(x, place)
        return x


@pytest.mark.parametrize("precision", [None, pytest.param("int4", marks=pytest.mark.slow)])
@torch.no_grad()
def test_chains_give_what_launches_give(precision, assert_close):
    torch.manual_seed(SEEDS[0])
    model, shapes = Layers(*(Layer(176) for _ in range(4))), ({0: torch.export.Dim("rows")}, None)
    graph = fxkiln.capture(model, (torch.randn(3, 176), torch.tensor([0])), dynamic_shapes=shapes)
    plain, chained = (graph.lower(precision=precision, chain_kernels=on).compile() for on in (False, True))
    modules = [plain.load(threads=2), *(chained.load(threads=threads) for threads in (1, 2, 5))]
    launches = [[each.kernel for each in m.report.dispatches if not each.at_load] for m in modules[:2]]
    assert len(launches[1]) < len(launches[0]) / 2

    for call in range(100):
        x, place = torch.randn(2 + call % 23, 176), torch.tensor([call % 5])
        first, *others = (module(x, place) for module in modules)
        assert all(torch.equal(first, other) for other in others), call
        if precision is None and call < 8:
            assert_close(first, model(x, place))
    with pytest.raises(fxkiln.CallError, match="out of range"):
        modules[2](x, torch.tensor([5]))
    assert torch.equal(modules[0](x, place), modules[2](x, place))
