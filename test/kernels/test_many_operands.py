"""More tensors and sizes than one kernel of a device can take."""

import functools

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F


def tensors(count, *shape, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for _ in range(count)]


def running_sums(xs):
    return [y := xs[0] * 2, *(y := y + x for x in xs[1:])]


def epilogue(x, w, others):
    return running_sums([x @ w, *others])


def norms(xs):
    return [y := xs[0], *(y := F.layer_norm(y + x, x.shape[-1:]) for x in xs[1:])][1::2]


def masked_attention(q, masks):
    return sum(masks, q @ q.mT).softmax(-1) @ q


def momentum_step(rows, weights, gradients, momenta):
    """With a guard, whose status word every kernel that writes in place reads."""
    picked = gradients[0][rows]
    torch._foreach_mul_(momenta, 0.9)
    torch._foreach_add_(momenta, gradients)
    torch._foreach_add_(weights, momenta, alpha=-0.1)
    return picked


def scatter(x, indices, updates):
    return x.index_add(0, sum(indices), sum(updates))


def read_twice(xs):
    return sum(xs) + functools.reduce(torch.maximum, reversed(xs))


def pooled_convolution(x, w, before, after):
    return sum(after, F.max_pool2d(sum(before, F.conv2d(x, w)), 2))


def programs():
    torch.manual_seed(0)
    indices = [torch.randint(2, (5,)) for _ in range(19)]
    return {
        "cat": (torch.cat, [torch.randn(1 + n % 5, 3) for n in range(100)]),
        "stack": (lambda xs: torch.stack(xs, 1), tensors(40, 3, 4, dtype=torch.float16)),
        "sum": (sum, tensors(100, 3, 8)),
        "reduced_sum": (lambda xs: sum(xs).sum(1), tensors(19, 3, 8)),
        "read_twice": (read_twice, tensors(19, 7)),
        "running_sums": (running_sums, tensors(40, 3, 8)),
        "epilogue": (epilogue, *tensors(2, 8, 8), tensors(20, 8, 8)),
        "norms": (norms, tensors(14, 3, 8)),
        "masked_attention": (masked_attention, torch.randn(8, 4), tensors(18, 8, 8)),
        "momentum_step": (momentum_step, indices[0], *(tensors(14, 3, 4) for _ in range(3))),
        "scatter": (scatter, torch.randn(20, 4), indices, tensors(19, 5, 4)),
        "index_of_rank_17": (lambda x, i: x[tuple(i)], torch.randn([2] * 17), indices[:17]),
        "pooled_convolution": (
            pooled_convolution,
            *(torch.randn(1, 4, 8, 8), torch.randn(4, 4, 1, 1), tensors(8, 4, 1, 1), tensors(8, 4, 1, 1)),
        ),
    }


@pytest.mark.parametrize("name", programs())
def test_many_tensors(name, each_target, matches_eager):
    matches_eager(*programs()[name], target=each_target, threads=None)


@pytest.mark.slow
def test_a_thousand_tensors(each_target, matches_eager):
    matches_eager(lambda xs: (torch.cat(xs), sum(xs)), tensors(1000, 2), target=each_target, threads=None)


def test_many_sizes(each_target, matches_eager):
    """Seventy sizes, all of which a kernel needs to find the length of the result."""
    first, second = ([torch.randn(2 + (n + shift) % 3, 2) for n in range(70)] for shift in range(2))
    dynamic = ([{0: Dim(f"n{n}")} for n in range(70)],)
    matches_eager(
        lambda xs: torch.cat(xs) * 2,
        first,
        also=[(second,)],
        dynamic_shapes=dynamic,
        target=each_target,
        threads=None,
    )
