"""Sorts give eager's stable order, in time and memory that grow about as the length does."""

import math

import pytest
import torch
from torch.export import Dim

import fxkiln

AWKWARD = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-30, -1.0, 1.0])


def drawn(*shape):
    """With ties, and with every kind of awkward value."""
    awkward = AWKWARD[torch.randint(len(AWKWARD), shape)]
    return torch.where(torch.rand(shape) < 0.3, awkward, (torch.randn(shape) * 99).round() / 3)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_every_dtype_at_every_length(each_target):
    def program(x, whole):
        keys = [x.half(), x.double() / 7, whole, whole.to(torch.int8), whole.to(torch.uint8), whole > 0]
        orders = [key.argsort(dim=0, stable=True, descending=bool(n % 2)) for n, key in enumerate(keys)]
        return *x.T.sort(stable=True), *orders

    def arguments(length):
        return drawn(length, 2), torch.randint(-3, 3, (length, 2)) * 2**61 + torch.randint(
            -200, 200, (length, 2)
        )

    torch.manual_seed(0)
    sizes = [{0: Dim("length")}] * 2
    module = fxkiln.compile(program, arguments(8), dynamic_shapes=sizes, target=each_target)
    for length in (1, 2, 3, 32, 33, 64, 129, 700):
        given = arguments(length)
        assert_same(module(*given), program(*given))


def test_the_best_few_of_many(each_target):
    def program(x):
        return [x.topk(k, largest=largest) for k, largest in ((5, True), (20, False))]

    torch.manual_seed(0)
    x = torch.stack([drawn(1003), torch.randn(1003), *(torch.full([1003], edge) for edge in AWKWARD[[0, 3]])])
    x[2, [7, 1002]] = math.inf
    for (values, places), want in zip(
        fxkiln.compile(program, (x,), target=each_target)(x), program(x), strict=True
    ):
        assert_same([values, x.gather(1, places)], [want.values] * 2)
        assert all(len(row.unique()) == len(row) for row in places)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_long_sort_needs_little_memory(dtype):
    x = (torch.randn(500_000) * 1e12).to(dtype)
    module = fxkiln.compile(lambda x: x.sort(stable=True), (x,))
    assert_same(tuple(module(x)), tuple(x.sort(stable=True)))
    assert module.report.workspace_bytes <= 6 * x.nbytes
