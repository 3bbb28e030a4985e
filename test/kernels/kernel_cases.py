"""Random programs for each kernel generator. A case is a function and its arguments."""

import itertools
import math
import os
import random

import torch
from torch.nn import functional as F

# A longer search: FXKILN_TEST_SEEDS=100-400 pytest test/kernels -k random_programs
SEEDS = range(*map(int, os.environ.get("FXKILN_TEST_SEEDS", "0-12").split("-")))
SIZES = (1, 2, 3, 5, 7, 8, 13, 16, 24, 31, 32, 49, 64, 67, 97, 130)
EPILOGUES = (
    lambda y: y,
    lambda y: F.gelu(y + 1),
    lambda y: y.transpose(-1, -2).contiguous(),
    lambda y: y.relu() * y[..., :1],
    lambda y: (y.sigmoid(), y * 2),
    lambda y: y.flip(-1).roll(1, -2),
    lambda y: torch.cat([y * 2, y.sigmoid()], -1),
    lambda y: (z := torch.cat([y.relu(), -y, y + 1], -2), z.cos()),
)


def _spoilt(pick, x):
    """Sometimes with a NaN or an infinity, which must reach just the places that it does in eager."""
    if x.dtype.is_floating_point and pick.random() < 0.3:
        x.view(-1)[pick.randrange(x.numel())] = pick.choice([math.nan, math.inf, -math.inf])
    return x


def _laid_out(pick, shape, dtype, spoil=True):
    """A tensor, and the view of it that has `shape`."""
    *leading, rows, columns = shape
    stored, view = pick.choice(
        [
            (shape, lambda x: x),
            ((*leading, columns, rows), lambda x: x.transpose(-1, -2)),
            ((*leading, rows, 2 * columns + 1), lambda x: x[..., 1::2]),
            ((*leading, rows + 2, columns + 3), lambda x: x[..., 2:, :columns]),
        ]
    )
    x = torch.randn(stored).to(dtype)
    return (_spoilt(pick, x) if spoil else x), view


def _dtype(pick):
    return pick.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16, torch.float64])


def matmul(pick):
    m, k, n = (pick.choice(SIZES) for _ in range(3))
    m, k, n = pick.choice([(m, k, n)] * 3 + [(300 + m, k, n), (m, 2100 + k, n), (m, k, 500 + n)])
    batch, dtype, epilogue = pick.choice([(), (), (3,)]), _dtype(pick), pick.choice(EPILOGUES)
    x, left = _laid_out(pick, (*batch, m, k), dtype, epilogue is EPILOGUES[0])
    w, right = _laid_out(pick, (*pick.choice([(), batch]), k, n), dtype, False)
    w *= k**-0.5
    return pick.choice(
        [
            (lambda x, w: epilogue(left(x) @ right(w)), (x, w)),
            (lambda x: epilogue(left(x) @ right(w.to(x.dtype))), (x,)),
            (lambda w: epilogue(left(x.to(w.dtype)) @ right(w)), (w,)),
        ]
    )


def convolution(pick):
    groups, window = pick.choice([1, 1, 1, 2, 24]), pick.choice([1, 3, 3, 3, 5])
    channels, filters = (groups * (1 if groups > 2 else pick.choice([3, 16, 21, 40])) for _ in range(2))
    options = {"stride": pick.choice([1, 1, 2]), "dilation": pick.choice([1, 1, 1, 2]), "groups": groups}
    x = _spoilt(
        pick, torch.randn(pick.choice([1, 2]), channels, pick.randrange(9, 30), pick.randrange(9, 30))
    )
    w, padding = torch.randn(filters, channels // groups, window, window), pick.randrange(window // 2 + 1)

    def convolve(x, w):
        x = F.conv2d(x, torch.ones(channels, channels, 1, 1) / channels) if groups > 2 else x
        return F.conv2d(x, w, w[:, 0, 0, 0], padding=padding, **options)

    return pick.choice([(convolve, (x, w)), (lambda x: F.max_pool2d(convolve(x, w), 3, 2, 1), (x,))])


def attention(pick):
    queries, keys = pick.choice(SIZES), pick.choice([*SIZES, 600, 1100])
    depth, width, dtype = pick.choice([4, 32, 40]), pick.choice([5, 32, 64]), _dtype(pick)
    q, k, v = (
        torch.randn(2, 2, *shape).to(dtype) for shape in ((queries, depth), (keys, depth), (keys, width))
    )
    mask = torch.rand(queries, keys) < 0.7
    mask[0], mask[-1, : keys // 2] = False, False

    def written_out(q, k, v, mask):
        return (q @ k.transpose(-1, -2) / 5).masked_fill(~mask, -math.inf).softmax(-1) @ v

    return pick.choice(
        [
            (F.scaled_dot_product_attention, (q, k, v, mask)),
            (F.scaled_dot_product_attention, (q, k, v, torch.randn(2, 1, 1, keys).to(dtype))),
            (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), (q, k, v)),
            (written_out, (q, k, v, mask)),
        ]
    )


def rows(pick):
    shape = pick.choice([[pick.choice(SIZES) for _ in range(3)]] * 3 + [(2, 3, 40_003), (9_001, 5, 3)])
    dim = pick.randrange(3)
    function = pick.choice(
        [
            lambda x: x.softmax(dim),
            lambda x: (x + x.flip(0)).log_softmax(dim),
            lambda x: F.layer_norm(x, x.shape[dim:]),
            lambda x: (x.abs().sum(dim), x.amax((0, 2)), x.argmin(dim)),
            lambda x: x * torch.rsqrt(x.float().square().mean(dim, keepdim=True) + 1).to(x.dtype),
            lambda x: x.float().abs().cumsum(dim),
            lambda x: torch.var(x.float() + 50, (0, 2), correction=0),
            lambda x: (x - x.mean(dim, keepdim=True)) * (x * x.flip(dim)).mean(dim, keepdim=True),
        ]
    )
    x, view = _laid_out(pick, shape, _dtype(pick))
    return lambda x: function(view(x)), (x,)


def movement(pick):
    shape, dim = [pick.choice(SIZES[:-2]) for _ in range(3)], pick.randrange(3)
    dtype = pick.choice([torch.float32, torch.float16, torch.int64, torch.int8, torch.bool])
    (x, view), index = _laid_out(pick, shape, dtype), torch.randint(shape[dim], (11,))
    function = pick.choice(
        [
            lambda x, _: torch.cat([x, x.flip(dim), x], dim).permute(2, 0, 1).contiguous(),
            lambda x, _: F.pad(x, (2, 1, 0, 3)).roll((3, 1), (1, 2)),
            lambda x, _: x.permute(1, 2, 0).reshape(shape) * x,
            lambda x, index: x.index_select(dim, index),
            lambda x, index: x.float().index_add(dim, index, x.index_select(dim, index).float()),
        ]
    )
    return lambda x, index: function(view(x), index), (x, index)


def _padded(pick):
    amounts, fill = (
        [pick.choice([-1, 0, 0, 1, 2, 4]) for _ in range(pick.choice([2, 4, 6]))],
        pick.randrange(2),
    )

    def pad(y):
        cut = [amount if y.shape[-1 - n // 2] > 2 else abs(amount) for n, amount in enumerate(amounts)]
        return F.pad(y, cut, value=fill)

    return pad


def _sliced(pick):
    dim, start, step = pick.randrange(3), pick.choice([0, 1, 2, 4]), pick.choice([1, 1, 2, 3])
    return lambda y: y[(slice(None),) * dim + (slice(start % y.shape[dim], None, step),)]


def _joined(pick):
    dim = pick.randrange(3)
    parts = [
        lambda y: y,
        lambda y: y.flip(dim),
        lambda y: y.amax(dim, keepdim=True),
        lambda y: y.narrow(dim, 0, 1),
    ]
    chosen = pick.choices(parts, k=pick.randrange(2, 4))
    return lambda y: torch.cat([part(y) * (n or 1) for n, part in enumerate(chosen)], dim)


def _rearranged(pick):
    order, choice = pick.sample(range(3), 3), pick.random()

    def reshaped(y):
        """Into sizes that need not divide the old ones."""
        factors = [n for n in range(1, y[0].numel() + 1) if y.numel() % n == 0]
        return y.reshape(1, -1, factors[int(choice * len(factors))])

    return pick.choice([lambda y: y.permute(order), lambda y: y.mT, reshaped, lambda y: y.roll(3, order[0])])


def _reduced(pick):
    dims = pick.choice([(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
    return pick.choice(
        [
            lambda y: y + y.mean(dims, keepdim=True),
            lambda y: y.abs().sum(dims, keepdim=True),
            lambda y: y.tanh() * y.amax(dims, keepdim=True),
            lambda y: y.tanh().softmax(dims[0]),
            lambda y: y.abs().cumsum(dims[0]),
        ]
    )


def _multiplied(pick):
    filters, window, stride = pick.choice([3, 4, 16]), pick.choice([1, 3]), pick.choice([1, 1, 2])

    def weights(y, *shape):
        return (torch.arange(math.prod(shape)).view(shape).cos() / math.prod(shape[1:]) ** 0.5).to(y.dtype)

    def convolved(y):
        return F.conv2d(y[None], weights(y, filters, len(y), window, window), None, stride, window // 2)[0]

    def attended(y):
        scores = F.pad(y.tanh() @ y.tanh().mT / y.shape[-1], (0, window - 1), value=-1)
        return scores.softmax(-1) @ F.pad(y, (0, 0, 0, window - 1), value=1)

    return pick.choice(
        [
            convolved,
            lambda y: F.max_pool2d(convolved(y), 3, stride, 1),
            lambda y: y @ weights(y, filters, y.shape[-1]).T,
            attended,
        ]
    )


def _indexed(pick):
    dim, count = pick.randrange(3), pick.choice([4, 7])

    def places(length, size):
        return torch.arange(length) * 5 % size

    def scattered(y):
        index = places(y.shape[dim], count)
        return y.index_select(dim, places(count, y.shape[dim])).index_add(dim, index, y)

    return pick.choice([lambda y: y.index_select(dim, places(count, y.shape[dim])), scattered])


def edges(pick):
    """A chain of pads, slices and concatenations, among transpositions, reductions and products."""
    kinds = [_padded, _padded, _sliced, _joined, _rearranged, _rearranged, _reduced, _multiplied, _indexed]
    steps = [kind(pick) for kind in pick.choices(kinds, k=pick.randrange(3, 7))]
    shape = [pick.choice([1, 2, 3, 5]), *pick.choices([1, 3, 4, 6, 8, 12, 15, 20], k=2)]
    dtype = pick.choice([torch.float32] * 5 + [torch.float16, torch.float64])
    returned = {len(steps), pick.choice([len(steps), pick.randrange(1, len(steps))])}

    def chain(x):
        values = list(itertools.accumulate(steps, lambda y, step: step(y), initial=x))
        return tuple(values[n] for n in sorted(returned))

    return chain, (torch.randn(shape).to(dtype),)


GENERATORS = (matmul, convolution, attention, rows, movement, edges)


def draw(generator, seed):
    torch.manual_seed(seed)
    return generator(random.Random(seed))


def cases_of(generators, seeds):
    return {f"{g.__name__}_{seed}": draw(g, seed) for g in generators for seed in seeds}
