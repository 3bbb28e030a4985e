"""The steps of `awkward_programs`. Each gives a tensor of rank 3, or raises for unfit operands."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F

_DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.half,
    torch.bfloat16,
    torch.float,
)


@dataclass(frozen=True)
class Step:
    function: Callable
    jumps: bool = False  # A rounding error in an operand can change the result by any amount.
    is_masked: bool = False  # The same holds of its last operand alone, which is tested for zero.
    rounds: bool = False  # The result may have a rounding error even where the true one needs none.
    is_quadratic: bool = False


def arithmetic(pick):
    combine = pick.choice(
        [operator.add, operator.sub, operator.mul, torch.maximum, torch.minimum, torch.rsub]
    )
    number = pick.choice([1, 2, -3, 0, 1.0, 0.5, True])
    return pick.choice(
        [
            Step(lambda x, y: combine(x, y)),
            Step(lambda x, y: combine(x, y.amax((0, 1, 2)))),
            Step(lambda x: combine(x, number)),
            Step(lambda x: combine(number, x)),
            Step(lambda x, y, z: torch.addcmul(x, y, z, value=2)),
            Step(lambda x, y: torch.add(x, y, alpha=2)),
            Step(lambda x, y: x.clone().add_(y)),
            Step(lambda x, y: x / (y.abs() + 1), rounds=True),
            Step(lambda x: x.clamp(min=number)),
            Step(lambda x: (-x).relu() ** 2),
        ]
    )


def decision(pick):
    compare, dtype = pick.choice([operator.eq, operator.lt, operator.ge, operator.ne]), pick.choice(_DTYPES)
    dim, number = pick.randrange(3), pick.choice([0, 3, 0.75, -2])
    function = pick.choice(
        [
            lambda x, y: compare(x, y),
            lambda x: compare(x, number),
            lambda x, y, z: torch.where(compare(x, number), y, z),
            lambda x, y: x.masked_fill(y.bool(), number),
            lambda x: x.clamp(0, 100).to(dtype),
            lambda x, y: x // (y.abs() % 5 + 1),
            lambda x, y: x % (y.abs() % 5 + 1),
            lambda x, y: x & y | ~x,
            lambda x: x == x.amax(dim, keepdim=True),
            lambda x: x.argmax(dim, keepdim=True),
            lambda x: x.any(dim, keepdim=True),
            lambda x: x.sort(dim=dim, stable=True).indices,
            lambda x, y: x.gather(dim, y.long().expand_as(x) % x.shape[dim]),
            lambda x, y: x.scatter_add(dim, y.long().expand_as(x) % x.shape[dim], x),
        ]
    )
    return Step(function, jumps=True)


def smooth(pick):
    function = pick.choice([torch.tanh, torch.sigmoid, F.gelu, F.silu, torch.exp, torch.sin, torch.log1p])
    dtype = pick.choice([torch.half, torch.bfloat16, torch.float, torch.double])
    return pick.choice([Step(lambda x: function(x), rounds=True), Step(lambda x: x.to(dtype))])


def movement(pick):
    dim, order, (before, after) = pick.randrange(3), pick.sample(range(3), 3), pick.choices([0, 1, 3], k=2)
    amounts = [0, 0] * (2 - dim) + [before, after]
    function = pick.choice(
        [
            lambda x, y: torch.cat([x, y], dim),
            lambda x: F.pad(x, amounts, value=after),
            lambda x: F.pad(x, amounts)[(slice(None),) * dim + (slice(before + after, None),)],
            lambda x: x[(slice(None),) * dim + (slice(None, None, 2),)],
            lambda x: x.permute(order),
            lambda x: x.flip(dim).roll(before, order[0]),
            lambda x: x.permute(order).reshape(x.shape),
            lambda x: x.tril(before - after),
        ]
    )
    return Step(function)


def reduction(pick):
    dims, dim = pick.choice([(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)]), pick.randrange(3)
    return pick.choice(
        [
            Step(lambda x: x.sum(dims, keepdim=True)),
            Step(lambda x: x - x.amin(dims, keepdim=True)),
            Step(lambda x: x.cumsum(dim)),
            Step(lambda x: x.mean(dims, keepdim=True), rounds=True),
            Step(lambda x: x.std(dims, correction=0, keepdim=True), rounds=True),
            Step(lambda x: x.softmax(dim), rounds=True),
            Step(lambda x: x.logsumexp(dims, keepdim=True), rounds=True),
            Step(lambda x: F.layer_norm(x, x.shape[2:], eps=1e-3), rounds=True),
            Step(lambda x: F.normalize(x, dim=dim, eps=1e-3), rounds=True),
        ]
    )


def masked(pick):
    dim = pick.randrange(3)
    function = pick.choice(
        [
            lambda x, m: x.masked_fill(m.logical_not(), -math.inf).softmax(dim),
            lambda x, m: x.masked_fill(m.logical_not(), -math.inf).softmax(dim).nan_to_num(),
            lambda x, m: x.masked_fill(m.logical_not(), -math.inf).logsumexp(dim, keepdim=True),
            lambda x, m: (x * m.bool()).sum(dim, keepdim=True) / m.bool().expand_as(x).sum(dim, keepdim=True),
        ]
    )
    return Step(function, rounds=True, is_masked=True)


def attention(pick):
    diagonal, form = pick.choice([None, 0, -1]), pick.randrange(5)

    def attend(q, k, m):
        k, present = k.to(q.dtype), m.bool().expand_as(q)[..., :1]
        mask = present & present.mT
        mask = mask if diagonal is None else mask.tril(diagonal)
        if form < 2:
            # A boolean mask hides a NaN score, as the docs say, and eager's does not.
            q, k = (q, k) if form else (q.nan_to_num(0, 0, 0), k.nan_to_num(0, 0, 0))
            bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -math.inf)
            return F.scaled_dot_product_attention(q, k, k, bias if form else mask)
        weights = (q @ k.mT / 8).masked_fill(~mask, -math.inf).softmax(-1)
        return (
            weights if form == 2 else weights.nan_to_num() if form == 3 else weights.masked_fill(~mask, 0)
        ) @ k

    return Step(attend, is_masked=True, rounds=True, is_quadratic=True)


def product(pick):
    window, channels = pick.choice([1, 3, 3]), pick.choice([3, 16, 32])
    reader = pick.choice([torch.sqrt, torch.sign, torch.relu])

    def convolved(x):
        """Zeros stay zeros, since nothing is negative."""
        image = x.abs().unsqueeze(1) * torch.arange(channels).view(-1, 1, 1).remainder(3).to(x.dtype)
        filters = (torch.arange(channels * channels * window * window) % 5).to(x.dtype) / 16
        return reader(F.conv2d(image, filters.view(channels, -1, window, window), padding=window // 2)).amax(
            1
        )

    return pick.choice(
        [
            Step(lambda x, y: x @ y.to(x.dtype).mT, is_quadratic=True),
            Step(lambda x, y: x.mT @ y.to(x.dtype), is_quadratic=True),
            Step(lambda x, y: F.linear(x, y[0, :4].to(x.dtype))),
            Step(lambda x, y: torch.baddbmm(x[..., :1], x, y.to(x.dtype).mT, alpha=0.25), is_quadratic=True),
            Step(convolved, rounds=True),
            Step(lambda x: F.max_pool2d(x, 3, 1, 1)),
        ]
    )


KINDS = (arithmetic, arithmetic, decision, decision, smooth, movement, reduction, masked, attention, product)
