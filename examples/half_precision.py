"""A half-precision block with a well-known bug: its RMS norm squares in f16. See docs/debugging.md."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        variance = x.pow(2).mean(-1, keepdim=True)
        normed = x * torch.rsqrt(variance + 1e-6)
        return self.down(nn.functional.gelu(self.up(normed)))


def make() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    x = torch.randn(16, 64)
    x[0, 7] = 2500  # Trained transformers have a few such outliers.
    return Block(64).half(), (x.half(),)
