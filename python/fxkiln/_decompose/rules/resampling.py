"""The resampling operations that PyTorch 2.13's own table lacks."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..registry import Refusal, rule
from .common import along, aten, widened

_NEAREST = 1
_BORDER, _REFLECTION = 1, 2


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))


def _antialiased(op: Any, kernel: Callable[[Tensor], Tensor], reach: int) -> None:
    @rule(op)
    def resize(x: Tensor, sizes: Any, align_corners: bool, *factors: float | None) -> Tensor:
        """One product per axis, with a matrix that depends on sizes alone."""
        if not x.is_floating_point():
            raise Refusal("it is supported for floating-point images only")
        result = widened(x)
        for dim, count, factor in zip((-2, -1), sizes, factors, strict=True):
            size = x.shape[dim]
            if align_corners:
                ratio = (size - 1) / (count - 1) if count > 1 else 0.0
            else:
                ratio = 1 / factor if factor else size / count
            scale = result.new_full((), ratio)
            stretch = scale.clamp(min=1)
            centres = scale * (torch.arange(count, dtype=result.dtype) + 0.5)
            taps = torch.arange(size, dtype=result.dtype).unsqueeze(1)
            first, end = ((centres + side * stretch + 0.5).trunc() for side in (-reach, reach))
            weights = kernel(((taps - centres + 0.5) / stretch).abs()) * ((taps >= first) & (taps < end))
            total = weights.sum(0)
            weights = weights / torch.where(total == 0, 1.0, total)
            result = result @ weights if dim == -1 else weights.T @ result
        return result.to(x.dtype)


_antialiased(aten._upsample_bilinear2d_aa.default, _triangle, 1)
_antialiased(aten._upsample_bicubic2d_aa.default, _cubic, 2)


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
