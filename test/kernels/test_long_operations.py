"""Scans, segments, transforms, sampling and long sorts, on every target."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

import fxkiln

AWKWARD = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0])


@pytest.fixture(params=["cpu", "cuda", pytest.param("vulkan", marks=pytest.mark.slow)])
def each_target(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue(request.param)


def spoilt(*shape, share=0.02):
    """With ties, and a few awkward values."""
    awkward = AWKWARD[torch.randint(len(AWKWARD), shape)]
    return torch.where(torch.rand(shape) < share, awkward, (torch.randn(shape) * 9).round() / 3)


def applied(module, name):
    return any(summary.applied for summary in module.report.passes if summary.name == name)


def test_scans_at_any_length(matches_eager, each_target):
    def program(x):
        whole = x.nan_to_num(0, 0, 0).long()
        return x.cummax(1), x.cummin(0), x.logcumsumexp(1), x.cumsum(0), whole.cumsum(1), (x > 4).cummax(1)

    torch.manual_seed(0)
    others = [(spoilt(*shape),) for shape in ((1, 1), (3, 8), (70, 33), (2, 300))]
    sizes = ({0: Dim("rows"), 1: Dim("columns")},)
    matches_eager(program, spoilt(5, 19), also=others, dynamic_shapes=sizes, target=each_target)


def test_a_long_scan_takes_many_workgroups(matches_eager, each_gpu):
    def program(x):
        return x.cumsum(0), x.cummax(0)

    torch.manual_seed(0)
    others, sizes = [(torch.randn(length),) for length in (1, 2049)], ({0: Dim("length")},)
    module = matches_eager(program, torch.randn(33_000), also=others, dynamic_shapes=sizes, target=each_gpu)
    assert applied(module, "split-scans")


def test_a_long_sort_is_shared_out(each_target):
    def program(x):
        return x.sort(stable=True)

    torch.manual_seed(0)
    lines = 1 if each_target.startswith("vulkan") else 2  # Two keep lavapipe busy.
    module = fxkiln.compile(
        program, (torch.empty(lines, 2**17),), dynamic_shapes=({1: Dim("n")},), target=each_target
    )
    assert applied(module, "split-sorts")
    for length in (1, 65, 40_001 if each_target == "cpu" else 700):
        x = torch.stack([spoilt(length, share=0.3), torch.randn(length)])[:lines]
        torch.testing.assert_close(module(x), program(x), rtol=0, atol=0, equal_nan=True)


def test_the_best_few_of_a_short_line(each_target):
    def program(x, whole):
        return x.topk(3), x.half().topk(8, largest=False), whole.topk(2, 0), whole.topk(4, largest=False)

    torch.manual_seed(0)
    x, whole = spoilt(9, 21, share=0.4), torch.randint(-2, 2, (9, 21)).int() * 2**30
    got = fxkiln.compile(program, (x, whole), target=each_target)(x, whole)
    for (values, places), want, source, dim in zip(
        got, program(x, whole), (x, x.half(), whole, whole), (1, 1, 0, 1), strict=True
    ):
        torch.testing.assert_close([values, source.gather(dim, places)], [want[0]] * 2, equal_nan=True)
        assert places.sort(dim).values.diff(dim=dim).all()


def test_bags_and_segments(matches_eager, each_target):
    def program(table, ids, offsets, scales):
        rows = table[ids]
        return (
            F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=scales),
            F.embedding_bag(ids, table, offsets, mode="mean", padding_idx=3),
            F.embedding_bag(ids, table, offsets, mode="max"),
            torch.segment_reduce(rows, "min", offsets=offsets, initial=0.5),
            torch.segment_reduce(
                torch.stack([rows[:, 0], rows[:, 5]]), "sum", offsets=offsets.repeat(2, 1), axis=1
            ),
        )

    def arguments(count, offsets):
        return torch.randn(9, 37), torch.randint(9, (count,)), torch.tensor(offsets), torch.randn(count)

    torch.manual_seed(0)
    count = Dim("count")
    module = matches_eager(
        program,
        *arguments(40, [0, 3, 3, 20]),
        also=[arguments(1, [0, 0, 1, 1]), arguments(300, [0, 0, 299, 300])],
        dynamic_shapes=(None, {0: count}, None, {0: count}),
        target=each_target,
    )
    for offsets in ([1, 2, 3, 4], [0, 3, 2, 4], [0, 1, 2, 41]):
        with pytest.raises(fxkiln.CallError, match="the offsets must rise"):
            module(*arguments(40, offsets))


def test_fourier_transforms(matches_eager, each_target):
    def program(x, line):
        z = torch.fft.rfft(x)
        return (
            torch.view_as_real(z),
            z[..., [0, -1]].angle().abs(),
            torch.fft.irfft(z * z, n=35),
            torch.view_as_real(torch.fft.ifft(z[:2], dim=1, norm="ortho")),
            torch.view_as_real(torch.fft.fft(line[:17])),
            torch.fft.irfft(torch.fft.rfft(line)),
        )

    torch.manual_seed(0)
    others, sizes = [(torch.randn(2, 18, 48), torch.randn(288))], ({0: Dim("lines", min=2)}, None)
    matches_eager(
        program,
        torch.randn(5, 18, 48),
        torch.randn(288),
        also=others,
        dynamic_shapes=sizes,
        target=each_target,
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fourier_transforms_of_many_lengths(matches_eager, dtype):
    def program(x):
        lengths = (1, 2, 3, 26, 77, 4096, 4099, 8192)
        return [(torch.view_as_real(z := torch.fft.rfft(x, n)), torch.fft.irfft(z, n)) for n in lengths]

    matches_eager(program, torch.randn(5, 8192, dtype=dtype), tol=1e-5 if dtype == torch.float32 else 1e-12)


def test_sampling_on_a_grid(matches_eager, each_target):
    def program(image, grid, wild):
        return (
            F.grid_sample(image, wild, "bilinear", "zeros", False),
            F.grid_sample(image, wild, "nearest", "border", True),
            F.grid_sample(image, grid, "bicubic", "reflection", False),
            F.grid_sample(image[:, None], F.pad(grid, (0, 1))[:, None], "bilinear", "zeros", True),
        )

    torch.manual_seed(0)
    image, grid = torch.randn(2, 3, 6, 7), torch.randn(2, 4, 9, 2)
    image[0, 0, 0, 0], wild = math.nan, grid.clone()
    wild[1, 0, :3, 0] = torch.tensor([math.nan, math.inf, -1e30])
    matches_eager(program, image, grid, wild, target=each_target)


def test_a_strided_write_costs_only_its_slice(matches_eager, each_target):
    def write(cache, rows):
        cache[:, 43:300:40] = rows
        cache[1::2, 7::100] += 1
        return rows + 1

    module = matches_eager(write, torch.randn(3, 400, 8), torch.randn(3, 7, 8), target=each_target)
    assert sum(dispatch.bytes_moved for dispatch in module.report.dispatches) < 3 * 400 * 8


@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
def test_products_of_bytes_are_exact(matches_eager, target):
    def program(x, y):
        return torch._int_mm(x, y), x.to(torch.uint8).int() @ y.int(), x.int() @ y.to(torch.uint8).int()

    def arguments(rows):
        x, y = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((rows, 67), (67, 70)))
        x[0], y[:, 0] = -128, -128
        return x, y

    torch.manual_seed(0)
    sizes = ({0: Dim("rows")}, None)
    module = matches_eager(
        program, *arguments(20), also=[arguments(1), arguments(61)], dynamic_shapes=sizes, target=target
    )
    assert [dispatch.kind for dispatch in module.report.dispatches].count("matmul_int8") == 3
