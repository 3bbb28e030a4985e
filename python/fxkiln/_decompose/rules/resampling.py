"""Sampling on a grid, where PyTorch 2.13's own table lacks it."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from .common import along, aten, widened

_NEAREST = 1
_BORDER, _REFLECTION = 1, 2


def _source_position(coordinate: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    place = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)
        folded = (place - low).abs() % (2 * span)
        place = torch.minimum(folded, 2 * span - folded) + low
    return place.clamp(0, size - 1) if padding in (_BORDER, _REFLECTION) else place


@rule(aten.grid_sampler_3d)
def grid_sampler_3d(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes, wide = x.shape[2:], widened(x)
    places = [_source_position(widened(grid)[..., 2 - a], sizes[a], padding, align_corners) for a in range(3)]

    def sample(corner: list[Tensor], weight: Any) -> Tensor:
        deep, high, broad = ((at >= 0) & (at < size) for at, size in zip(corner, sizes, strict=True))
        inside = deep & high & broad
        indices = (torch.where(inside, at, 0).long() for at in corner)
        values = aten.index(wide, [along(torch.arange(x.shape[0]), 0, 4), None, *indices]).movedim(-1, 1)
        return torch.where(inside.unsqueeze(1), values * weight, 0.0)

    if mode == _NEAREST:
        return sample([place.round() for place in places], 1).to(x.dtype)
    total: Any = 0
    for steps in itertools.product((0, 1), repeat=3):
        corner = [place.floor() + step for place, step in zip(places, steps, strict=True)]
        weight: Any = math.prod(1 - (place - at).abs() for place, at in zip(places, corner, strict=True))
        total = total + sample(corner, weight.unsqueeze(1))
    return total.to(x.dtype)
