"""Operands are converted to their common dtype before any arithmetic, as eager converts them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import fxkiln

DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float32)
VALUES = torch.tensor([0, 1, 200, -128, 3, 127, -7, 90])
BINARY = (
    "add sub rsub mul div floor_divide remainder pow float_power fmax hypot xlogy ldexp gcd lt isclose isin"
)
OPERATIONS = {name: getattr(torch, name) for name in BINARY.split()} | {
    "reflected": lambda x, y: y - x,
    "rsub_alpha": lambda x, y: torch.rsub(x, y, alpha=3),
    "addcmul": lambda x, y: torch.addcmul(y, x, x, value=2),
    "addcdiv": lambda x, y: torch.addcdiv(x, y, x, value=3),
    "in_place": lambda x, y: x.clone().sub_(y),
}


def tensors(shift):
    values = VALUES.roll(shift)
    return [(values * 1.25 if dtype.is_floating_point else values).to(dtype) for dtype in DTYPES]


def uses(function):
    """With each other dtype, as a vector and as a 0-d tensor, and with numbers."""
    for i, j in itertools.permutations(range(len(DTYPES)), 2):
        yield lambda xs, ys, i=i, j=j: function(xs[i], ys[j])
    for i in range(len(DTYPES)):
        yield lambda xs, ys, i=i: function(xs[i], ys[3][0])
        yield lambda xs, ys, i=i: function(xs[i], 2.5)


def in_eager(use, operands):
    try:
        return use(*operands)
    except (RuntimeError, TypeError, AttributeError):
        return None


@pytest.mark.parametrize("name", OPERATIONS)
def test_decompositions_promote_first(name, assert_close):
    operands = tensors(0), tensors(3)
    accepted = [use for use in uses(OPERATIONS[name]) if in_eager(use, operands) is not None]
    graph = fxkiln.capture(lambda xs, ys: [use(xs, ys) for use in accepted], operands)
    assert_close(graph.module(*operands[0], *operands[1]), [use(*operands) for use in accepted])


def test_awkward_cases_of_compound_operations(matches_eager, each_target):
    def program(pixels, numbers, members, table, offsets):
        bags = [
            F.embedding_bag(torch.arange(8), table, offsets, mode=mode, include_last_offset=True)
            for mode in ("sum", "mean", "max")
        ]
        spreads = [(numbers * scale).std(-1) / scale for scale in (1e22, 1.0, 1e-25)]
        return 1.0 - pixels, torch.isin(numbers, members), torch.isin(members, members), bags, spreads

    members = torch.tensor([*range(0, 80, 2), math.inf, *[math.nan] * 60])
    pixels, numbers = torch.tensor([0, 1, 200], dtype=torch.uint8), torch.arange(100.0).view(2, 50)
    matches_eager(
        program, pixels, numbers, members, torch.randn(10, 4), torch.tensor([0, 2, 5]), target=each_target
    )
