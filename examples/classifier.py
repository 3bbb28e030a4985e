"""The model that docs/walkthrough.md takes through every pass."""

import torch


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(64, 32)
        self.log_scale = torch.nn.Parameter(torch.zeros(32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.linear(x) * self.log_scale.exp()).softmax(-1)


def make() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    return Classifier(), (torch.randn(8, 64),)
