"""Max pooling that keeps one byte for each window, and whose gradient is a gather instead of a scatter."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..._decompose.rules.common import along, pad_dim, widened
from ..._decompose.rules.pooling import Windows

_MOST_TAPS = 25


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: Windows) -> Tensor:
        patches = pool.of(x, -math.inf)
        largest = patches.amax(pool.taps)
        winner = torch.zeros_like(largest, dtype=torch.int32)
        # Backwards, so that the first of equal elements wins.
        for number, (row, column) in reversed(list(enumerate(itertools.product(*map(range, pool.kernel))))):
            winner = torch.where(patches[..., row, column] < largest, winner, number)
        # Padding ties with a window of nothing but -inf, where eager names the first real element.
        first: Any = 0
        for axis in range(pool.axes):
            first = first * pool.kernel[axis] + (-pool.starts(axis)).clamp(min=0).int()
        ctx.save_for_backward(torch.where(largest == -math.inf, first, winner).to(torch.uint8))
        ctx.pool = pool
        return largest

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (winner,), pool = ctx.saved_tensors, ctx.pool
        reach = [-(-size // stride) for size, stride in zip(pool.kernel, pool.stride, strict=True)]
        total = None
        for earlier in itertools.product(*map(range, reach)):
            shares, winners, tap = widened(grad), winner, torch.zeros((), dtype=torch.int32)
            for axis, back in enumerate(earlier):
                shares, winners = (_spread(part, pool, axis, back) for part in (shares, winners))
                place = torch.arange(pool.sizes[axis], dtype=torch.int32) + pool.padding[axis]
                offset = along(place % pool.stride[axis] + back * pool.stride[axis], axis, pool.axes)
                inside = (offset < pool.kernel[axis]) & (tap >= 0)
                tap = torch.where(inside, tap * pool.kernel[axis] + offset, -1)
            term = torch.where(winners == tap, shares, 0)
            total = term if total is None else total + term
        assert total is not None
        return total.to(grad.dtype), None


def _spread(x: Tensor, pool: Windows, axis: int, back: int) -> Tensor:
    """For each input position, the window `back` before the last one that starts at or before it."""
    dim, stride, padding = x.dim() - pool.axes + axis, pool.stride[axis], pool.padding[axis]
    x = pad_dim(x, dim, back, -(-pool.kernel[axis] // stride) + 1).unsqueeze(dim + 1)
    repeated = x.expand(*x.shape[: dim + 1], stride, *x.shape[dim + 2 :]).flatten(dim, dim + 1)
    return repeated.narrow(dim, padding, pool.sizes[axis])


def max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    """None for a call that is left to PyTorch, which also reports what is wrong with an invalid one."""
    if return_indices or not (input.requires_grad and input.dim() in (3, 4)):
        return None
    pool = Windows(input, 2, kernel_size, stride, padding, dilation, ceil_mode)
    usual = (
        all(type(size) is int for size in (*pool.kernel, *pool.stride, *pool.padding))
        and pool.dilation == [1, 1]
        and math.prod(pool.kernel) <= _MOST_TAPS
        and all(0 <= 2 * pad <= size for pad, size in zip(pool.padding, pool.kernel, strict=True))
    )
    return _MaxPool.apply(input, pool) if usual else None
