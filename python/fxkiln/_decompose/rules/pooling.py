"""Pooling as reductions over sliding windows."""

import math
from typing import Any

import torch
from torch import Tensor

from ..registry import rule
from .common import along, aten, is_known, lowest, per_axis, resized, widened, windows


class Windows:
    """The windows of a pooling over the last `axes` dimensions of tensors shaped like `x`."""

    def __init__(
        self, x: Tensor, axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
    ):
        self.axes = axes
        self.kernel = per_axis(kernel, axes)
        self.stride = per_axis(stride or kernel, axes)
        self.padding = per_axis(padding, axes)
        self.dilation = per_axis(dilation, axes)
        self.sizes = x.shape[-axes:]
        self.ceil = ceil
        self.counts = [self._count(axis) for axis in range(axes)]
        self.taps = list(range(-axes, 0))

    def _count(self, axis: int) -> Any:
        size, stride, padding = self.sizes[axis], self.stride[axis], self.padding[axis]
        room = size + 2 * padding - (self.kernel[axis] - 1) * self.dilation[axis] - 1
        count = room // stride + 1
        if self.ceil:
            # A last, partial window counts unless it starts in the padding.
            count = torch.sym_min((room + stride - 1) // stride, (size + padding - 1) // stride) + 1
        if count < 1:
            raise RuntimeError(f"a window of {self.kernel} is too large for an input of {list(self.sizes)}")
        return count

    def of(self, x: Tensor, fill: Any) -> Tensor:
        first = x.dim() - self.axes
        amounts = [
            amount
            for pad, stride in zip(reversed(self.padding), reversed(self.stride), strict=True)
            for amount in (pad, pad + (stride - 1) * self.ceil)
        ]
        x = aten.constant_pad_nd(x, amounts, fill)
        for a in range(self.axes):
            x = windows(x, first + a, self.kernel[a], self.stride[a], self.dilation[a])
            x = x.narrow(first + a, 0, self.counts[a])
        return x

    def starts(self, axis: int) -> Tensor:
        """Where each window begins, which is negative in the padding."""
        return along(
            torch.arange(self.counts[axis]) * self.stride[axis] - self.padding[axis], axis, self.axes
        )

    def indices(self, tap: Tensor) -> Tensor:
        """The flat input position of tap number `tap` of each window."""
        index: Any = 0
        for a in range(self.axes):
            offset = tap // math.prod(self.kernel[a + 1 :]) % self.kernel[a]
            place = self.starts(a) + offset * self.dilation[a]
            # Padding wins only where the whole window is the lowest value; eager names its first element.
            index = index * self.sizes[a] + torch.where(place < 0, place % self.dilation[a], place)
        return index

    def divisor(self, count_padding: bool, override: int | None) -> Any:
        if override or (not self.ceil and (count_padding or not any(self.padding))):
            return override or math.prod(self.kernel)
        total: Any = 1
        for a in range(self.axes):
            margin = self.padding[a] if count_padding else 0
            end = (self.starts(a) + self.kernel[a]).clamp(max=self.sizes[a] + margin)
            total = total * (end - self.starts(a).clamp(min=-margin))
        return total


def max_pool_taps(axes: int, x: Tensor, *options: Any) -> tuple[Windows, Tensor, Tensor]:
    pool = Windows(x, axes, *options)
    patches = pool.of(x, lowest(x.dtype))
    return pool, patches.amax(pool.taps), patches.flatten(-axes).argmax(-1)


def _scatter_to_winners(grad: Tensor, x: Tensor, indices: Tensor, axes: int) -> Tensor:
    flat = torch.zeros_like(widened(x)).flatten(-axes)
    return (
        flat.scatter_add(-1, indices.flatten(-axes), widened(grad).flatten(-axes)).view(x.shape).to(x.dtype)
    )


def _max_pool(axes: int) -> None:
    @rule(
        getattr(aten, f"max_pool{axes}d_with_indices"),
        because="it gathers the windows, and constrains dynamic sizes",
    )
    def with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        pool, values, tap = max_pool_taps(axes, x, *options)
        return values, pool.indices(tap)

    rule(getattr(aten, f"max_pool{axes}d"), because="it traces the indices too, and in 1-D fixes the length")(
        lambda x, *options: max_pool_taps(axes, x, *options)[1]
    )
    if axes > 1:
        backward = getattr(aten, f"max_pool{axes}d_with_indices_backward")
        rule(backward, because="it rules out a dynamic size of 1")(
            lambda grad, x, *rest: _scatter_to_winners(grad, x, rest[-1], axes)
        )


def _average_pool(axes: int) -> None:
    @rule(getattr(aten, f"avg_pool{axes}d"))
    def forward(x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, *divisor: Any) -> Tensor:
        pool = Windows(x, axes, kernel, stride, padding, 1, ceil)
        total = pool.of(widened(x), 0).sum(pool.taps)
        rounding = None if x.is_floating_point() else "trunc"
        return torch.div(total, pool.divisor(*divisor), rounding_mode=rounding).to(x.dtype)

    @rule(getattr(aten, f"avg_pool{axes}d_backward"))
    def backward(
        grad: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, *divisor: Any
    ) -> Any:
        pool = Windows(x, axes, kernel, stride, padding, 1, ceil)
        shares = widened(grad) / pool.divisor(*divisor)
        for a in range(axes):
            place = torch.arange(pool.sizes[a]) + pool.padding[a]
            first = ((place - pool.kernel[a]) // pool.stride[a] + 1).clamp(min=0)
            end = (place // pool.stride[a] + 1).clamp(max=pool.counts[a])
            shares = _ranges(shares, a - axes, first, end, -(-pool.kernel[a] // pool.stride[a]), 0).sum(
                a - axes
            )
        return shares.to(grad.dtype)


def _ranges(x: Tensor, dim: int, first: Tensor, end: Tensor, longest: int, fill: Any) -> Tensor:
    """The elements from each `first` to its `end` along `dim` (negative), which becomes two dimensions."""
    places = first.unsqueeze(1) + torch.arange(longest)
    picked = x.index_select(dim, places.clamp(max=x.shape[dim] - 1).flatten()).unflatten(dim, places.shape)
    return torch.where((places < end.unsqueeze(1)).view(*places.shape, *[1] * (-dim - 1)), picked, fill)


def _bins(size: Any, count: Any) -> tuple[Tensor, Tensor, Any]:
    """Where each bin of an adaptive pooling starts and ends, and a bound on their lengths."""
    number = torch.arange(count)
    return number * size // count, ((number + 1) * size + count - 1) // count, (size + count - 1) // count + 1


def _adaptive_average(x: Tensor, counts: Any) -> Tensor:
    if all(is_known(count == 1) for count in counts):
        return x.mean(list(range(-len(counts), 0)), keepdim=True)
    result = widened(x)
    for dim, count in enumerate(counts, -len(counts)):
        if is_known(count == 0):
            result = result.narrow(dim, 0, 0)
        elif is_known(x.shape[dim] % count == 0):
            result = result.view(resized(result.shape, dim, count, x.shape[dim] // count)).mean(dim)
        else:
            first, end, longest = _bins(x.shape[dim], count)
            result = _ranges(result, dim, first, end, longest, 0).sum(dim) / along(end - first, 0, -dim)
    return result.to(x.dtype)


def _adaptive_average_backward(grad: Tensor, x: Tensor, axes: int) -> Tensor:
    shares = widened(grad)
    for dim in range(-axes, 0):
        first, end, _ = _bins(x.shape[dim], grad.shape[dim])
        # The bins that cover an input position are the positions that cover it with the sizes swapped.
        covering = _bins(grad.shape[dim], x.shape[dim])
        shares = _ranges(shares / along(end - first, 0, -dim), dim, *covering, 0).sum(dim)
    return shares.to(grad.dtype)


def _adaptive_max(x: Tensor, counts: Any) -> tuple[Tensor, Tensor]:
    axes = len(counts)
    indices = torch.arange(math.prod(x.shape[-axes:])).view(x.shape[-axes:]).expand(x.shape)
    for dim, count in reversed(list(enumerate(counts, -axes))):
        bins = _bins(x.shape[dim], count)
        x, winner = _ranges(x, dim, *bins, lowest(x.dtype)).max(dim)
        indices = indices.gather(dim, along(bins[0], 0, -dim) + winner)
    return x, indices


def _adaptive_pool(axes: int) -> None:
    average = (getattr(aten, f"{prefix}adaptive_avg_pool{axes}d") for prefix in ("", "_"))
    rule(*average, because="it constrains dynamic sizes, and restrides some results")(
        lambda x, counts: _adaptive_average(x, per_axis(counts, axes))
    )
    rule(getattr(aten, f"_adaptive_avg_pool{axes}d_backward"))(
        lambda grad, x: _adaptive_average_backward(grad, x, axes)
    )
    rule(getattr(aten, f"adaptive_max_pool{axes}d"), because="it handles only bins of one size")(
        lambda x, counts: _adaptive_max(x, per_axis(counts, axes))
    )
    rule(getattr(aten, f"adaptive_max_pool{axes}d_backward"))(
        lambda grad, x, indices: _scatter_to_winners(grad, x, indices, axes)
    )


for _axes in (1, 2, 3):
    _max_pool(_axes)
for _axes in (2, 3):
    _average_pool(_axes)
    _adaptive_pool(_axes)


@rule(aten.fractional_max_pool2d.default, aten.fractional_max_pool3d.default)
def fractional_max_pool(x: Tensor, window: Any, counts: Any, samples: Tensor) -> tuple[Tensor, Tensor]:
    """`samples` shifts the windows of each image and channel. For two axes, it has the last one first."""
    axes = samples.shape[-1]
    shifts = widened(samples.flip(-1) if axes == 2 else samples)
    planes = x.shape[:-axes]
    shifts = shifts[: x.shape[0]] if len(planes) == 2 else shifts[0]
    places: Any = 0
    for axis, (size, taps, count) in enumerate(
        zip(x.shape[-axes:], per_axis(window, axes), per_axis(counts, axes), strict=True)
    ):
        steps, shift = torch.arange(count), shifts[..., axis, None]
        stride = shift.new_full((), size - taps) / max(count - 1, 1)
        starts = torch.where(
            steps == count - 1, size - taps, ((steps + shift) * stride).long() - (shift * stride).long()
        )
        shape = [[length if n == axis else 1 for n in range(axes)] for length in (count, taps)]
        places = places * size + (starts.unsqueeze(-1) + torch.arange(taps)).view(
            *planes, *shape[0], *shape[1]
        )
    places = places.flatten(-axes)
    values, best = x.flatten(-axes).gather(-1, places.flatten(len(planes))).view(places.shape).max(-1)
    return values, places.gather(-1, best.unsqueeze(-1)).squeeze(-1)


rule(aten.fractional_max_pool2d_backward.default)(
    lambda grad, x, _, __, best: _scatter_to_winners(grad, x, best, 2)
)
rule(aten.fractional_max_pool3d_backward.default)(
    lambda grad, x, _, __, best: _scatter_to_winners(grad, x, best, 3)
)
