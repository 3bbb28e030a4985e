"""Nets of grouped convolutions that transformers has no configuration for."""

import torch
from torch import Tensor, nn


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _stem(outputs: int, size: int) -> list[nn.Module]:
    return [_unit(3, outputs, size, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]


def _head(inputs: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000)]


class _ShuffleBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        half = outputs // 2
        self.side = None
        if stride > 1:
            self.side = nn.Sequential(
                _unit(inputs, inputs, 3, stride, inputs), _unit(inputs, half), nn.ReLU()
            )
        self.main = nn.Sequential(
            _unit(inputs if stride > 1 else half, half),
            nn.ReLU(),
            _unit(half, half, 3, stride, half),
            _unit(half, half),
            nn.ReLU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        kept, changed = x.chunk(2, 1) if self.side is None else (self.side(x), x)
        joined = torch.cat([kept, self.main(changed)], 1)
        return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet_v2() -> nn.Module:
    layers, inputs = _stem(24, 3), 24
    for outputs, depth in ((116, 4), (232, 8), (464, 4)):
        for block in range(depth):
            layers.append(_ShuffleBlock(inputs, outputs, 1 if block else 2))
            inputs = outputs
    return nn.Sequential(*layers, _unit(inputs, 1024), nn.ReLU(), *_head(1024))


class _GroupedBottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 2
        self.main = nn.Sequential(
            _unit(inputs, width),
            nn.ReLU(),
            _unit(width, width, 3, stride, 32),
            nn.ReLU(),
            _unit(width, outputs),
        )
        self.side = nn.Identity() if inputs == outputs else _unit(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.main(x) + self.side(x))


def resnext26() -> nn.Module:
    layers, inputs = _stem(64, 7), 64
    for outputs in (256, 512, 1024, 2048):
        layers.append(_GroupedBottleneck(inputs, outputs, 1 if outputs == 256 else 2))
        layers.append(_GroupedBottleneck(outputs, outputs, 1))
        inputs = outputs
    return nn.Sequential(*layers, *_head(inputs))
