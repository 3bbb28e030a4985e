"""`interpolate`, as PyTorch 2.13's CPU kernels compute it. Its own decompositions pick other pixels.

Each mode gives, for each axis, the taps that every output position reads. Sizes enter as tensors of the
image's own precision, so that dynamic ones need neither f64 nor a constraint.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import is_contiguous_for_memory_format_or_false, suggest_memory_format
from torch.utils._python_dispatch import _disable_current_modes

from ..registry import Refusal, rule
from .common import along, aten, is_known, resized, widened

# The index and the weight of one tap, for each output position.
Tap = tuple[Tensor, Tensor]

# Up to this height plus width, eager uses its channels-last kernel for any layout.
_SMALL_OUTPUT = 128
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CUBIC_SHARPNESS = -0.75


def _compared(relation: Any, left: Any, right: Any) -> Any:
    """A relation between sizes: a bool if it is the same at every size, or else a tensor."""
    if is_known(holds := relation(left, right)) or is_known(torch.sym_not(holds)):
        return is_known(holds)
    return relation(torch.full((), left - right, dtype=torch.int64), 0)


def _where(condition: Any, then: Any, otherwise: Any) -> Any:
    if isinstance(condition, bool):
        return then if condition else otherwise
    return torch.where(condition, then, otherwise)


@dataclass(frozen=True)
class _Axis:
    size: Any
    count: Any
    factor: float | None
    align_corners: bool
    dtype: torch.dtype

    def number(self, value: Any) -> Tensor:
        is_size = isinstance(value, torch.SymInt)
        return torch.full((), value, dtype=torch.int64 if is_size else self.dtype).to(self.dtype)

    @property
    def ratio(self) -> tuple[Any, Any]:
        """Input pixels, to so many output pixels."""
        if self.align_corners:
            return (self.size - 1) * torch.sym_min(self.count - 1, 1), torch.sym_max(self.count - 1, 1)
        return (1 / self.factor, 1) if self.factor else (self.size, self.count)

    @property
    def scale(self) -> Tensor:
        above, below = self.ratio
        if isinstance(above, torch.SymInt) or isinstance(below, torch.SymInt):
            return self.number(above) / self.number(below)
        return self.number(above / below)

    @property
    def places(self) -> Tensor:
        return torch.arange(self.count).to(self.dtype)

    @property
    def is_kept(self) -> Any:
        return _compared(operator.eq, self.count, self.size)

    @property
    def repeats(self) -> int | None:
        """How often each pixel is the nearest, if that is a power of two, with which floats are exact."""
        if not (isinstance(self.size, int) and isinstance(self.count, int) and 0 < self.count < 2**22):
            return None
        times = self.count // max(self.size, 1)
        is_exact = times * self.size == self.count and times.bit_count() == 1
        return times if is_exact and self.factor in (None, times) else None

    def sources(self) -> Tensor:
        """Where in the input each output pixel lies."""
        return self.scale * self.places if self.align_corners else self.scale * (self.places + 0.5) - 0.5

    def clamped(self, index: Tensor) -> Tensor:
        return index.long().clamp(0, self.size - 1)


def _axes(x: Tensor, counts: Any, factors: Sequence[Any], align_corners: bool = False) -> list[_Axis]:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    described = zip(x.shape[2:], counts, factors, strict=True)
    return [_Axis(*axis, align_corners, dtype) for axis in described]


def _gathered(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return aten._unsafe_index(x, [None, None, *(along(i, d, len(indices)) for d, i in enumerate(indices))])


def _laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    layout = torch.contiguous_format if x._has_symbolic_sizes_strides else suggest_memory_format(x)  # type: ignore[attr-defined]
    return result.to(x.dtype).clone(memory_format=layout)


def _takes_channels_last_kernel(x: Tensor, counts: Any) -> Any:
    """Eager has two kernels for the nearest pixel, and they disagree."""
    layout = _CHANNELS_LAST.get(x.dim())
    if (
        layout
        and is_known(x.shape[1] > 3)
        and is_contiguous_for_memory_format_or_false(x, memory_format=layout)
    ):
        return True
    return x.dim() == 4 and _compared(operator.le, sum(counts), _SMALL_OUTPUT)


def _nearest_index(axis: _Axis, channels_last: Any) -> Tensor:
    scale = dataclasses.replace(axis, dtype=torch.float32).scale
    if axis.factor:
        scale = _where(
            axis.is_kept, 1.0, _where(_compared(operator.eq, axis.count, 2 * axis.size), 0.5, scale)
        )
    return _where(channels_last, axis.places.float() * scale, (axis.places * axis.scale).float())


def _exact_nearest_index(axis: _Axis, channels_last: Any) -> Tensor:
    centres, scale = axis.places.float() + 0.5, dataclasses.replace(axis, dtype=torch.float32).scale
    plain = centres * scale
    if axis.dtype == torch.float64:
        return _where(channels_last, plain, (axis.sources() + 0.5).float())
    return _where(channels_last, plain, torch.where(_rounds_up_to_one(axis, scale, plain), 1.0, plain))


def _rounds_up_to_one(axis: _Axis, scale: Tensor, product: Tensor) -> Tensor:
    """Eager's other kernel subtracts a half in a fused multiply-add, and adds it again.

    That rounds twice, and so takes to 1 a product that lacks under three quarters of a last place. What it
    lacks is found in integers, since a Vulkan driver may rearrange floats.
    """
    bits = scale.view(torch.int32)
    mantissa, last_place = (bits & (2**23 - 1)) | 2**23, 1 << (127 - (bits >> 23)).clamp(0, 24)
    lack = -((2 * torch.arange(axis.count).int() + 1) * mantissa) & (2**24 - 1)
    return (product == 1 - 2**-24) & (4 * lack < 3 * last_place)


def _nearest(index: Callable[[_Axis, Any], Tensor], x: Tensor, counts: Any, *factors: Any) -> Tensor:
    axes = _axes(x, counts, factors)
    if all(repeats := [axis.repeats for axis in axes]):
        spread = x[(..., *[slice(None), None] * len(axes))]
        sizes = [size for axis, times in zip(axes, repeats, strict=True) for size in (axis.size, times)]
        return _laid_out_like(x, spread.expand(*x.shape[:2], *sizes).reshape(*x.shape[:2], *counts))
    channels_last = _takes_channels_last_kernel(x, counts)
    indices = [axis.clamped(index(axis, channels_last)) for axis in axes]
    return _laid_out_like(x, _gathered(x, indices))


def _linear_taps(axis: _Axis) -> list[Tap]:
    sources = _where(axis.is_kept, axis.places, axis.sources().clamp(min=0))
    first = axis.clamped(sources)
    share = (sources - first).clamp(0, 1)
    return [(first, 1 - share), (_where(axis.is_kept, first, axis.clamped(first + 1)), share)]


def _cubic(distance: Tensor, sharpness: float) -> Tensor:
    near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
    far = sharpness * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0.0))


def _cubic_taps(axis: _Axis) -> list[Tap]:
    sources = axis.sources()
    first = sources.floor().long().clamp(max=axis.size - 1)
    share = (sources - first).clamp(0, 1)
    return [(axis.clamped(first + n), _cubic((share - n).abs(), _CUBIC_SHARPNESS)) for n in (-1, 0, 1, 2)]


def _weighted(
    taps_of: Callable[[_Axis], list[Tap]], x: Tensor, counts: Any, corners: bool, *factors: Any
) -> Any:
    if not x.is_floating_point():
        return _in_fixed_point(functools.partial(_merged_taps, taps_of), x, counts, corners, factors)
    taps, wide = [taps_of(axis) for axis in _axes(x, counts, factors, corners)], widened(x)

    def total(chosen: list[Tensor]) -> Tensor:
        if (dim := len(chosen)) == len(taps):
            return _gathered(wide, chosen)
        terms = (total([*chosen, index]) * along(weight, dim, len(taps)) for index, weight in taps[dim])
        return functools.reduce(operator.add, terms)

    return _laid_out_like(x, total([]))


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _lanczos(distance: Tensor) -> Tensor:
    return torch.where(distance < 3, distance.sinc() * (distance / 3).sinc(), 0.0)


def _filter(kernel: Callable[[Tensor], Tensor], reach: int, axis: _Axis) -> tuple[Tensor, Tensor, Tensor]:
    """By tap and output position: the index, the weight, and whether eager reads that tap at all."""
    above, below = axis.ratio
    half_width = (
        math.ceil(reach * above) if isinstance(above, float) else (reach * above + below - 1) // below
    )
    stretch, centres = axis.scale.clamp(min=1), axis.scale * (axis.places + 0.5)
    first, end = ((centres + side * stretch + 0.5).long() for side in (-reach, reach))
    taps = first.clamp(min=0) + torch.arange(2 * torch.sym_max(half_width, reach) + 1).unsqueeze(1)
    inside = taps < end.clamp(max=axis.size)
    weights = torch.where(inside, kernel(((taps - centres + 0.5) / stretch).abs()), 0.0)
    total = weights.sum(0)
    return axis.clamped(taps), weights / torch.where(total == 0, 1.0, total), inside


def _window(kernel: Callable[[Tensor], Tensor], reach: int, axis: _Axis) -> tuple[Tensor, Tensor, Tensor]:
    """The same, where eager copies an axis that keeps its size."""
    taps, weights, inside = _filter(kernel, reach, axis)
    own, only_first = torch.arange(axis.count), along(torch.arange(taps.shape[0]), 0, 2) == 0
    chosen = zip((own, 1.0, only_first), (taps, weights, inside), strict=True)
    return tuple(_where(axis.is_kept, *pair) for pair in chosen)


def _antialiased(kernel: Any, reach: int, x: Tensor, counts: Any, corners: bool, *factors: Any) -> Tensor:
    if not x.is_floating_point():
        return _in_fixed_point(lambda axis: _window(kernel, reach, axis)[:2], x, counts, corners, factors)
    result = widened(x)
    for dim, axis in reversed(list(enumerate(_axes(x, counts, factors, corners), 2))):
        if axis.is_kept is not True:
            taps, weights, inside = _window(kernel, reach, axis)
            weights, inside = (part.unsqueeze(-1) if dim == 2 else part for part in (weights, inside))
            values = aten._unsafe_index(result, [*[None] * dim, taps])
            result = torch.where(inside, values * weights, 0.0).sum(dim)
    return _laid_out_like(x, result)


def _stacked_taps(taps_of: Callable[[_Axis], list[Tap]], axis: _Axis) -> Tap:
    indices, weights = map(torch.stack, zip(*taps_of(axis), strict=True))
    return indices, weights


def _merged_taps(taps_of: Callable[[_Axis], list[Tap]], axis: _Axis) -> Tap:
    """By tap and output position. Taps that an edge has moved to one pixel count as the first of them."""
    indices, weights = _stacked_taps(taps_of, axis)
    is_same = indices.unsqueeze(1) == indices
    is_first = is_same.int().argmax(1) == torch.arange(len(indices)).unsqueeze(1)
    return indices, (weights * is_same).sum(1) * is_first


def _in_fixed_point(
    window: Callable[[_Axis], Tap], x: Tensor, counts: Any, corners: bool, factors: Any
) -> Tensor:
    """Eager resizes bytes one axis at a time, with weights of 16 bits."""
    if x.dtype != torch.uint8 or x.dim() != 4:
        raise Refusal("it is supported for floats, and for two-dimensional images of bytes")
    result = x
    for dim, axis in reversed(list(enumerate(_axes(x, counts, factors, corners), 2))):
        if axis.is_kept is True:
            continue
        # The weights come from f64. For static sizes they are constants, and the target needs none.
        is_static = isinstance(axis.size, int) and isinstance(axis.count, int)
        with _disable_current_modes() if is_static else contextlib.nullcontext():
            taps, weights = window(dataclasses.replace(axis, dtype=torch.float64))
            bits = ((weights.max() * (2 << torch.arange(22)) + 0.5).long() < 2**15).sum().int()
            weights = (weights * (1 << bits) + weights.sign() / 2).int()
        values = aten._unsafe_index(result, [*[None] * dim, taps]).int()
        total = (values * (weights.unsqueeze(-1) if dim == 2 else weights)).sum(dim, dtype=torch.int32)
        result = ((total + (1 << (bits - 1))) >> bits).clamp(0, 255).to(torch.uint8)
    return _laid_out_like(x, result)


def _gradient(window: Callable[[_Axis], Any], grad: Tensor, counts: Any, shape: Any, *options: Any) -> Tensor:
    """Gives each output pixel's gradient to its taps, one axis at a time."""
    corners, factors = options[: -len(counts)], options[-len(counts) :]
    total = widened(grad)
    for dim, axis in enumerate(_axes(grad.new_empty(shape), counts, factors, *corners), 2):
        taps, weights, *inside = window(axis)
        spread = (*weights.shape, *[1] * (grad.dim() - 1 - dim))
        terms = total.unsqueeze(dim) * weights.view(spread)
        if inside:  # A weight of zero would still pass on a NaN.
            terms = torch.where(inside[0].view(spread), terms, 0.0)
        zeros = total.new_zeros(resized(total.shape, dim, axis.size))
        total = zeros.index_add(dim, taps.flatten(), terms.flatten(dim, dim + 1))
    return total.to(grad.dtype)


def _cubic_gradient(grad: Tensor, counts: Any, shape: Any, corners: bool, *factors: Any) -> Tensor:
    """Eager copies it if both sizes are kept, though the factors move the pixels in the forward pass."""
    if not corners and any(factor not in (None, 1) for factor in factors):
        kept = [_compared(operator.eq, *sizes) for sizes in zip(counts, shape[2:], strict=True)]
        if all(each is True for each in kept):
            return grad.clone()
        if not any(each is False for each in kept):
            raise Refusal("with a scale factor, it must be known whether the sizes change")
    return _gradient(functools.partial(_stacked_taps, _cubic_taps), grad, counts, shape, corners, *factors)


def _nearest_window(index: Callable[[_Axis, Any], Tensor], axis: _Axis) -> Tap:
    """Eager's gradients pick as its channels-last kernel does."""
    return axis.clamped(index(axis, True)).unsqueeze(0), torch.ones(1, axis.count, dtype=axis.dtype)


def _by_size_or_factors(resize: Callable[..., Any], x: Tensor, counts: Any, *rest: Any) -> Any:
    *options, factors = rest
    counts = upsample_compute_output_size(x.shape, counts, factors)
    return resize(x, counts, *options, *(factors or [None] * len(counts)))


_NEAREST = {
    **{f"upsample_nearest{n}d": _nearest_index for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _exact_nearest_index for n in (1, 2, 3)},
}
_WEIGHTED = {
    **{f"upsample_{name}": _linear_taps for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": _cubic_taps,
}
_ANTIALIASED: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "_upsample_bilinear2d_aa": (_triangle, 1),
    "_upsample_bicubic2d_aa": (functools.partial(_cubic, sharpness=-0.5), 2),
    "_upsample_lanczos2d_aa": (_lanczos, 3),
}
_MODES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_nearest, index) for name, index in _NEAREST.items()},
    **{name: functools.partial(_weighted, taps_of) for name, taps_of in _WEIGHTED.items()},
    **{name: functools.partial(_antialiased, *kernel) for name, kernel in _ANTIALIASED.items()},
}
_WINDOWS: dict[str, Callable[[_Axis], Any]] = {
    **{name: functools.partial(_nearest_window, index) for name, index in _NEAREST.items()},
    **{name: functools.partial(_stacked_taps, taps_of) for name, taps_of in _WEIGHTED.items()},
    **{name: functools.partial(_filter, *kernel) for name, kernel in _ANTIALIASED.items()},
}
_GRADIENTS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_gradient, window) for name, window in _WINDOWS.items()},
    "upsample_bicubic2d": _cubic_gradient,
}
# The functions that `interpolate` calls, and what computes each.
RESIZES = {getattr(torch._C._nn, n): functools.partial(_by_size_or_factors, f) for n, f in _MODES.items()}

for _name, _resize in _MODES.items():
    _op, _because = getattr(aten, _name), "it picks other pixels than eager, and needs f64 for dynamic sizes"
    rule(_op.default, because=_because)(_resize)
    rule(_op.vec, because=_because)(functools.partial(_by_size_or_factors, _op.default))
    rule(getattr(aten, f"{_name}_backward").default)(_GRADIENTS[_name])
