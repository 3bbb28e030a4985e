"""Products on wgmma against eager, on the double: operands that TMA can address, in every kind of plan."""

import dataclasses
import itertools

import pytest
import torch
from kernel_cases import EPILOGUES, GENERATORS, SEEDS, cases_of
from test_plans import edited, planned_by  # noqa: F401
from torch.nn import functional as F

import fxkiln
from fxkiln.passes.gpu.hopper.plans import WgmmaProductPlan

pytestmark = pytest.mark.usefixtures("declared_bounds")


def _aligned(pick, shape, dtype):
    """A tensor of NaNs with lines of whole 16 bytes, and the view of it that has `shape` and numbers."""
    transposed, before = pick.random() < 0.4, pick.choice([0, 0, 8])
    *leading, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape

    def view(x):
        inside = x[..., 1 : 1 + rows, before : before + columns]
        return inside.transpose(-1, -2) if transposed else inside

    x = torch.full((*leading, rows + 2, before + -(-columns // 8) * 8), torch.nan, dtype=dtype)
    view(x).normal_(std=shape[-1] ** -0.25)
    return x, view


def product(pick):
    m, k, n = (pick.choice([2, 8, 17, 40, 64, 72, 100, 136, 200, 264]) for _ in range(3))
    batch, dtype = pick.choice([(), (), (3,)]), pick.choice([torch.float16, torch.bfloat16])
    (x, left), epilogue = _aligned(pick, (*batch, m, k), dtype), pick.choice([EPILOGUES[0], *EPILOGUES])
    w, right = _aligned(pick, (*pick.choice([(), batch]), k, n), dtype)
    return lambda x, w: epilogue(left(x) @ right(w)), (x, w)


def convolution(pick):
    rank, groups, stride = pick.choice([1, 2, 2, 2, 3]), pick.choice([1, 1, 2]), pick.choice([1, 1, 2])
    window, dilation = [pick.choice([1, 2, 3, 3]) for _ in range(rank)], pick.choice([1, 1, 2])
    image = [stride * pick.randrange(5, 4 + 24 // rank) for _ in range(rank)]
    channels, filters = pick.choice([8, 16, 40, 72]), pick.choice([8, 20, 72])
    x = torch.randn(pick.choice([1, 3]), *image, groups * channels).half()
    w = (torch.randn(groups * filters, *window, channels) / channels).half()
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"], last = [pick.randrange(size) for size in window], pick.choice([1, -1])

    def convolve(x, w):
        y = getattr(F, f"conv{rank}d")(x.movedim(-1, 1), w.movedim(-1, 1), **options)
        return y.relu().movedim(1, last).contiguous()

    return convolve, (x, w)


@pytest.mark.parametrize("generator", [product, convolution])
def test_random_programs_and_plans(planned_by, check_cases, cuda_as, generator):  # noqa: F811
    chosen = []

    def choose(pick, backend, node, candidates):
        if not (newer := [plan for plan in candidates if isinstance(plan, WgmmaProductPlan)]):
            return candidates[0]
        # With few workgroups, each takes several tiles.
        few = [dataclasses.replace(plan, workgroups=pick.choice([1, 2, 3, 132])) for plan in newer]
        chosen.append(edited(pick, backend, node, few))
        return chosen[-1]

    planned_by(choose, SEEDS[0])
    check_cases(cases_of([generator], SEEDS[::2]), cuda_as("sm_90a"))
    assert len(chosen) >= len(SEEDS) // 4


@pytest.mark.slow
@pytest.mark.parametrize("generator", GENERATORS)
def test_the_random_programs_of_every_target(check_cases, cuda_as, generator):
    check_cases(cases_of([generator], SEEDS), cuda_as("sm_90a"))


class Convolutions(torch.nn.Sequential):
    def __init__(self):
        sizes = itertools.pairwise([16, 32, 24, 40])
        layers = (torch.nn.Conv2d(*pair, 3, stride, 1) for pair, stride in zip(sizes, (1, 2, 1), strict=True))
        super().__init__(*layers)


def test_what_tma_cannot_address_takes_the_older_kernel_and_is_reported(cuda_as, assert_close):
    model, x = Convolutions().eval(), torch.randn(2, 16, 12, 10)
    with torch.no_grad():
        want = model(x).half()
    module = fxkiln.compile(model.half(), (x.half(),), target=cuda_as("sm_90a"))
    assert_close(module(x.half()), want)
    kinds = [dispatch.kind for dispatch in module.report.dispatches if not dispatch.at_load]
    assert kinds == ["convolution_mma", "convolution_wgmma", "convolution_wgmma"]
    (reason,) = (each.reason for each in module.report.declined if each.pass_name == "stage-operands")
    assert "older kernel" in reason and "left operand" in reason


def test_tensor_maps_follow_the_sizes_and_addresses_of_replayed_calls(cuda_as, assert_close):
    def arguments(depth):
        return torch.randn(depth, 24).half(), torch.randn(depth, 16).half()

    sizes = [{0: torch.export.Dim("depth")}] * 2
    module = fxkiln.compile(
        lambda x, y: x.T @ y, arguments(9), target=cuda_as("sm_90a"), dynamic_shapes=sizes
    )
    assert [dispatch.kind for dispatch in module.report.dispatches] == ["matmul_wgmma"]
    for depth in (9, 200, 9, 200, 1, 9, 200):
        x, y = arguments(depth)
        assert_close(module(x, y), (x.float().T @ y.float()).half())
