"""Scatters of every type, at sizes far from their example's."""

import cuda_double
import pytest
import torch
from torch.export import Dim

import fxkiln

SCATTERS = {
    "add": lambda x, i, y: x.index_add(0, i, y),
    "last": lambda x, i, y: x.scatter(0, i[:, None].expand_as(y), y),
    "amax": lambda x, i, y: x.scatter_reduce(0, i[:, None].expand_as(y), y, "amax"),
    "prod": lambda x, i, y: x.scatter_reduce(0, i[:, None].expand_as(y), y.sign() + (y == 0), "prod"),
}


def operands(dtype, updates, rows=301):
    x, y = (torch.randint(-99, 99, (count, 3)).to(dtype) for count in (rows, updates))
    if dtype == torch.int64:
        y *= 2**31 + 1
    return x, torch.randint(rows, (updates,)), y


def compiled(function, dtype, example, target):
    n = Dim("n")
    return fxkiln.compile(
        function, operands(dtype, example), dynamic_shapes=({}, {0: n}, {0: n}), target=target
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.float32, torch.int8], ids=str)
def test_any_number_of_updates(each_gpu, dtype):
    def scatters(x, i, y):
        return [scatter(x, i, y) for scatter in SCATTERS.values()]

    module = compiled(scatters, dtype, 8, each_gpu)
    for updates in (2, 512, 513, 3000):
        args = operands(dtype, updates)
        torch.testing.assert_close(module(*args), scatters(*args), rtol=0, atol=0)


def test_a_few_floats_are_added_in_order_whatever_the_example(each_gpu):
    module = compiled(SCATTERS["add"], torch.float32, 5000, each_gpu)
    args = torch.zeros(301, 3), torch.randint(2, (512,)), torch.randn(512, 3)
    assert module(*args).equal(SCATTERS["add"](*args))


def instructions(module, args):
    with cuda_double.counting() as counts:
        module(*args)
    return counts["warp_instructions"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("add", torch.int64), ("add", torch.float32), ("amax", torch.float64), ("last", torch.float32)],
    ids=str,
)
def test_work_grows_with_the_updates(cuda, name, dtype):
    """A warp has 32 threads, so this allows each updated element 320 instructions."""
    updates = 20_000
    args = operands(dtype, updates, rows=301)
    for module in (
        compiled(SCATTERS[name], dtype, 64, cuda),
        fxkiln.compile(SCATTERS[name], args, target=cuda),
    ):
        assert instructions(module, args) < 10 * 3 * updates


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.int16, torch.bfloat16], ids=str)
def test_narrow_types_in_place(cuda, declared_bounds, matches_eager, dtype):
    """The tensors end in the middle of a word."""

    def update(x, z, i, y):
        x.index_put_((i,), y, accumulate=True)
        z.index_put_((i,), y[:1])

    x, i, y = (t.sign() if t.ndim == 2 else t for t in operands(torch.float32, 600, rows=21))
    matches_eager(update, x.to(dtype), x.to(dtype), i, y.to(dtype), target=cuda, threads=None)
