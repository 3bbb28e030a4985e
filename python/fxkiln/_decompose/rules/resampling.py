"""Sampling on a grid. Each axis has a few taps, and a sample is the weighted sum of their combinations."""

import functools
import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from .common import aten, gather_clamped, is_known, widened

_NEAREST, _CUBIC = 1, 2
_BORDER, _REFLECTION = 1, 2
_SHARPNESS = -0.75

# Its offset in the flat image, or a negative number outside the image; and its weight.
_Tap = tuple[Tensor, Tensor | None]


def _unnormalised(coordinate: Tensor, size: Any, align_corners: bool) -> Tensor:
    return (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2


def _mirrors(size: Any, align_corners: bool) -> tuple[float, Any]:
    """Where the first is, and how far on the second."""
    return (0, torch.sym_max(size - 1, 1)) if align_corners else (-0.5, size)


def _padded(place: Tensor, size: Any, padding: int, align_corners: bool) -> Tensor:
    if padding == _REFLECTION:
        low, span = _mirrors(size, align_corners)
        folded = (place - low).abs() % (2 * span)
        place = torch.minimum(folded, 2 * span - folded) + low
    return (
        torch.where(place > 0, place, 0).clamp(max=size - 1) if padding in (_BORDER, _REFLECTION) else place
    )


def _cubic(distance: Tensor, is_near: bool) -> Tensor:
    if is_near:
        return ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    return ((_SHARPNESS * distance - 5 * _SHARPNESS) * distance + 8 * _SHARPNESS) * distance - 4 * _SHARPNESS


def _taps(coordinate: Tensor, size: Any, stride: Any, mode: int, *options: Any) -> list[_Tap]:
    place = _unnormalised(coordinate, size, options[-1])
    taps: list[_Tap]
    if mode == _CUBIC:
        first = place.floor()
        distances = {n: place - first - n if n <= 0 else n - (place - first) for n in range(-1, 3)}
        taps = [(_padded(first + n, size, *options), _cubic(d, n in (0, 1))) for n, d in distances.items()]
    elif mode == _NEAREST:
        taps = [(_padded(place, size, *options).round(), None)]
    else:
        place = _padded(place, size, *options)
        taps = [(place.floor(), 1 - (place - place.floor())), (place.floor() + 1, place - place.floor())]
    return [(torch.where((at >= 0) & (at < size), at.int() * stride, -1), weight) for at, weight in taps]


def _taps_of_each_axis(points: Tensor, sizes: Any, *options: Any) -> list[list[_Tap]]:
    """A point has its coordinates in the opposite order."""
    return [
        _taps(points[..., -1 - a], size, math.prod(sizes[a + 1 :]), *options) for a, size in enumerate(sizes)
    ]


def _slopes(coordinate: Tensor, size: Any, mode: int, padding: int, align_corners: bool) -> list[Tensor]:
    """Of each tap's weight, by the coordinate."""
    place, scale = _unnormalised(coordinate, size, align_corners), size - 1 if align_corners else size
    if mode == _CUBIC:
        part = place - place.floor()
        near = [(3 * (_SHARPNESS + 2) * d - 2 * (_SHARPNESS + 3)) * d for d in (part, 1 - part)]
        far = [((3 * d - 10) * d + 8) * _SHARPNESS for d in (part + 1, 2 - part)]
        return [slope * scale / 2 for slope in (far[0], near[0], -near[1], -far[1])]
    slope = torch.ones_like(place) * scale / 2
    if padding == _REFLECTION:
        low, span = _mirrors(size, align_corners)
        slope = torch.where(((place - low).abs() % (2 * span) > span) ^ (place < low), -slope, slope)
    if padding in (_BORDER, _REFLECTION):
        held = _padded(place, size, padding, align_corners)
        slope = torch.where((held > 0) & (held < size - 1), slope, 0.0)
    return [-slope, slope]


@rule(aten.grid_sampler_2d, aten.grid_sampler_3d, because="it checks indices that it has made itself")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    sizes, rank = x.shape[2:], x.dim() - 2
    if (
        grid.dim() != x.dim()
        or grid.shape[-1] != rank
        or grid.shape[0] != x.shape[0]
        or grid.dtype != x.dtype
    ):
        raise RuntimeError(f"a grid of shape {list(grid.shape)} and its dtype do not fit {list(x.shape)}")
    if any(is_known(size == 0) for size in sizes) or (mode == _CUBIC and rank == 3):
        raise RuntimeError("grid_sample takes an image that is not empty, and two axes to be bicubic")
    image, points = widened(x).flatten(2), widened(grid).flatten(1, -2).unsqueeze(1)
    shape = [*x.shape[:2], points.shape[2]]
    taps = _taps_of_each_axis(points, sizes, mode, padding, align_corners)

    def total(offsets: list[Tensor]) -> Tensor:
        if len(offsets) == rank:
            spread = [offset.expand(shape) for offset in offsets]
            values = gather_clamped(image, 2, functools.reduce(operator.add, spread))
            return torch.where(functools.reduce(operator.or_, spread) >= 0, values, 0.0)
        terms = [(total([*offsets, offset]), weight) for offset, weight in taps[len(offsets)]]
        return functools.reduce(operator.add, (t if weight is None else t * weight for t, weight in terms))

    result = total([])
    if rank == 3:  # There eager leaves out the weights of what is outside, which may be NaN.
        reached = [functools.reduce(operator.or_, (offset >= 0 for offset, _ in axis)) for axis in taps]
        result = torch.where(functools.reduce(operator.and_, reached), result, 0.0)
    return result.unflatten(2, grid.shape[1:-1]).to(x.dtype)


@rule(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sampler_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: Any
) -> tuple[Tensor | None, Tensor]:
    sizes, options = x.shape[2:], (mode, padding, align_corners)
    image, points = widened(x).flatten(2), widened(grid).flatten(1, -2).unsqueeze(1)
    grad, taps = widened(grad).flatten(2), _taps_of_each_axis(points, sizes, *options)
    moving = [] if mode == _NEAREST else sizes
    slopes = [_slopes(points[..., -1 - a], size, *options) for a, size in enumerate(moving)]
    of_image, of_axes = torch.zeros_like(image), [torch.zeros_like(points[..., 0]) for _ in sizes]
    for choice in itertools.product(range(len(taps[0])), repeat=len(sizes)):
        offsets, weights = zip(*(axis[n] for axis, n in zip(taps, choice, strict=True)), strict=True)
        is_inside = functools.reduce(operator.or_, offsets) >= 0
        places = torch.where(is_inside, functools.reduce(operator.add, offsets), 0).long().expand(grad.shape)
        share = grad if mode == _NEAREST else grad * math.prod(weights)
        of_image = of_image.scatter_add(2, places, torch.where(is_inside, share, 0.0))
        pull = (grad * gather_clamped(image, 2, places)).sum(1, keepdim=True)
        for a, own in enumerate(slopes):
            term = pull * math.prod([*weights[:a], own[choice[a]], *weights[a + 1 :]])
            of_axes[a] = of_axes[a] + torch.where(is_inside, term, 0.0)
    of_grid = torch.stack(of_axes[::-1], -1).view(grid.shape).to(grid.dtype)
    return of_image.view(x.shape).to(x.dtype) if wanted[0] else None, of_grid
