"""A product stores its result over the tensor that it adds, and the numbers stay the same."""

import pytest
import torch
from torch import nn

import fxkiln

slow = pytest.mark.slow


class Blocks(nn.Module):
    """Odd sizes, a residual that is read again later, and one that a product reads whole."""

    def __init__(self, width=83):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(5, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, 64, 1), nn.ReLU(), nn.Conv2d(64, width, 2, padding=1, dilation=2))
            for _ in range(4)
        )
        self.whole, self.last = nn.Conv2d(width, width, 1), nn.Conv2d(width, 8, 1)

    def forward(self, x):
        x, kept = self.first(x), []
        for block in self.blocks:
            kept.append(x := (x + block(x)).relu())
        x = x + self.whole(x)
        return self.last(x.tanh() * kept[1])


def overwritten(module):
    return sum(each.applied.get("over its addend", 0) for each in module.report.passes)


@pytest.mark.parametrize("precision", [None, "int8", pytest.param("bf16", marks=slow)])
def test_the_numbers_are_those_of_separate_tensors(assert_close, precision):
    model, x = Blocks().requires_grad_(False), torch.randn(3, 5, 23, 29)
    sizes = {"x": {0: torch.export.Dim("batch")}}
    over, apart = (
        fxkiln.compile(model, (x,), dynamic_shapes=sizes, precision=precision, threads=2, skip=skipped)
        for skipped in ([], ["overwrite-residuals"])
    )
    assert overwritten(over) >= 2 and overwritten(apart) == 0
    for x in (torch.randn(batch, 5, 23, 29) for batch in (3, 1, 4)):
        assert torch.equal(over(x), apart(x))
        assert_close(over(x), model(x), 5e-2 if precision else 1e-4)
