"""Layers that reach each kernel of narrow weights. They are compared with eager in f32, so only loosely."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fxkiln import Graph, capture

# Several times what rounding loses on random weights, and far less than a misplaced element would.
TOLERANCES = {"bf16": 5e-2, "int8": 5e-2, "int4": 0.3}


@dataclass(frozen=True)
class NarrowLayer:
    precision: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]

    def capture(self) -> Graph:
        return capture(self.make(), (torch.zeros(self.shape),))


def _at_each(
    precisions: tuple[str, ...], **layers: tuple[Callable[[], nn.Module], tuple[int, ...]]
) -> dict[str, NarrowLayer]:
    return {
        f"{name}_{each}": NarrowLayer(each, *layer) for name, layer in layers.items() for each in precisions
    }


SMALL = _at_each(
    ("int8", "int4"),
    matvec=(partial(nn.Linear, 1100, 72), (1, 1100)),
    matmul=(partial(nn.Linear, 200, 70), (37, 200)),
    convolution=(partial(nn.Conv2d, 40, 24, 3, padding=1), (2, 40, 7, 9)),
)
LARGE = _at_each(
    ("bf16", "int8", "int4"),
    large_matvec=(partial(nn.Linear, 4096, 8192), (1, 4096)),
    large_linear=(partial(nn.Linear, 2048, 4096), (2048, 2048)),
)
