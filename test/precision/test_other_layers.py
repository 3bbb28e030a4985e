"""Layers that reach a product by an unusual way are narrowed or declined, and stay close to eager."""

import pytest
import torch
from torch import nn
from torch.export import Dim

pytestmark = pytest.mark.slow
TOLERANCES = {"bf16": 1e-2, "int8": 3e-2}


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 2)
        self.halves, self.deep = nn.Linear(32, 24).half(), nn.Linear(2100, 9)
        self.images = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 34, 3, padding=1), nn.ConvTranspose2d(34, 8, 2, 2))
        )
        self.line = nn.Conv1d(32, 32, 3, groups=2)
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x, long, image):
        attended = self.attention(x, x.flip(0), x.flip(0), need_weights=False)[0]
        self.total += attended.sum(0)
        return attended, self.halves(x.half()).float(), self.deep(long), self.images(image), self.line(x.t())


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.recurrent = nn.Linear(32, 32), nn.Linear(32, 32), nn.GRU(32, 16)

    def forward(self, x):
        y = torch.cond(x[0, 0] > 0, lambda x: self.first(x), lambda x: self.second(x), (self.first(x),))
        return self.recurrent(y)[0]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_views_halves_windows_and_state_at_several_sizes(matches_eager, precision):
    def inputs(rows, side):
        return torch.randn(rows, 32), torch.randn(rows, 2100), torch.randn(1, 1, side, side + 1)

    torch.manual_seed(0)
    sizes = {0: Dim.AUTO}, {0: Dim.AUTO}, {2: Dim.AUTO, 3: Dim.AUTO}
    options = {"precision": precision, "tol": TOLERANCES[precision], "dynamic_shapes": sizes}
    module = matches_eager(Unusual(), *inputs(20, 9), also=[inputs(5, 6), inputs(151, 30)], **options)
    assert len(module.report.narrowed) >= 8


@pytest.mark.parametrize("precision", TOLERANCES)
def test_branches_and_loops(matches_eager, precision):
    torch.manual_seed(0)
    x = torch.randn(40, 32)
    module = matches_eager(Controlled(), x, also=[(-x,)], precision=precision, tol=TOLERANCES[precision])
    assert {each.weight for each in module.report.narrowed} >= {"first.weight", "second.weight"}
