"""Operands are converted to their common dtype before any arithmetic, as eager converts them."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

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


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"isin"}))
def test_promotion_leaves_a_size_dynamic(name):
    operands = tensors(0), tensors(3)
    accepted = [use for use in uses(OPERATIONS[name]) if in_eager(use, operands) is not None]
    sizes = ([{0: Dim("n")}] * len(DTYPES),) * 2
    graph = fxkiln.capture(lambda xs, ys: [use(xs, ys) for use in accepted], operands, dynamic_shapes=sizes)
    assert not graph.signature.constraints


def test_a_number_of_a_wider_kind_leaves_a_size_dynamic(matches_eager):
    def program(counts):
        return counts + 0.5, counts - 0.5, (counts > 1) + 3

    matches_eager(program, torch.arange(5), also=[(torch.arange(9),)], dynamic_shapes=({0: Dim("n")},))


def test_dtypes_that_the_meta_kernels_get_wrong(matches_eager):
    def program(half, single):
        losses = [loss(half, single) for loss in (F.huber_loss, F.soft_margin_loss)]
        return losses, torch.addr(single[0], half, half)

    matches_eager(program, torch.randn(8).half(), torch.randn(8))


def test_a_mask_may_stretch_what_it_selects_from(matches_eager):
    matches_eager(torch.masked_select, torch.randn(3, 1), torch.rand(3, 8) < 0.9)


def test_a_product_of_halves_is_scaled_before_it_is_rounded(matches_eager, each_target):
    def program(bias, x):
        scaled = {"alpha": 1 / 256, "beta": 2}
        return [
            torch.baddbmm(bias, x, x.mT, **scaled),
            torch.addbmm(bias, x, x.mT, **scaled),
            torch.addmm(bias, x[0], x[0].T, **scaled),
        ]

    x = torch.rand(2, 16, 32).half() * 200
    matches_eager(program, torch.randn(16).half(), x, target=each_target)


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


def test_a_range_of_integers_with_a_step_that_is_a_float(matches_eager):
    def positions(x):
        return torch.arange(x.shape[0], -x.shape[0], -1.0, dtype=torch.int64)

    matches_eager(positions, torch.ones(5), also=[(torch.ones(9),)], dynamic_shapes=({0: Dim("n")},))
