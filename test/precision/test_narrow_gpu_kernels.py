"""The GPU's products of bytes: every tile that each engine can have, and what they cost on the double."""

import pytest
import torch
from kernel_cases import SEEDS
from narrow_cases import Cases, Linear, Narrowing, linear_reference
from test_plans import edited, listed, planned_by  # noqa: F401

import fxkiln
from fxkiln import _stages
from fxkiln.passes.gpu.narrow.plan import GpuQuantisedPlan
from gpu_check import binaries

slow = pytest.mark.slow
PRECISIONS = ["int8", "int4"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def target(request, cuda_as):
    kind, _, arch = request.param.partition(":")
    if kind == "cuda":
        return cuda_as(arch)
    request.getfixturevalue("vulkan")
    return request.param


def products(module):
    return [each.kind for each in module.report.dispatches if each.flops]


@pytest.mark.parametrize(
    ("target", "precision", "suffix"),
    [
        ("cuda:sm_80", "int8", "_mma"),
        pytest.param("cuda:sm_75", "int8", "_mma", marks=slow),
        ("cuda:sm_75", "int4", "_mma"),
        ("vulkan:llvmpipe", "int8", "_coop"),
        pytest.param("vulkan:portable", "int8", "", marks=slow),
        pytest.param("vulkan:llvmpipe-plain", "int4", "", marks=slow),
    ],
    indirect=["target"],
)
def test_many_rows_take_the_matrix_units_and_few_take_one_launch(target, precision, suffix):
    cases = Cases(SEEDS[0], ["rows", "few rows"])
    module = fxkiln.compile(cases, cases.inputs, precision=precision, target=target)
    cases.check(module(*cases.inputs), module.report)
    kinds = sorted(each.kind for each in module.report.dispatches)
    assert kinds == [f"matmul_{precision}", f"matmul_{precision}{suffix}", "rows"]


@slow
@pytest.mark.parametrize("seed", SEEDS[::6])
@pytest.mark.parametrize("choose", [listed, edited])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("target", ["cuda:sm_80", "vulkan:llvmpipe"], indirect=True)
def test_any_plan(planned_by, target, precision, choose, seed):  # noqa: F811
    cases, varied = Cases(40 + seed), planned_by(choose, seed)
    module = fxkiln.compile(cases, cases.inputs, precision=precision, target=target)
    cases.check(module(*cases.inputs), module.report)
    assert varied & {"QuantisedProduct", "RoundedProduct", "Group"}


def test_a_tile_that_is_lower_than_a_vector_of_its_results(planned_by, cuda):  # noqa: F811
    low = GpuQuantisedPlan(instruction="dot.i8", rows=2, columns=64, groups=2, down=1, across=16, slices=2)
    planned_by(lambda _, __, ___, plans: low if isinstance(plans[0], GpuQuantisedPlan) else plans[0], 0)
    layer, x = torch.nn.Conv2d(3, 8, 3, 3), torch.randn(2, 3, 6, 9)
    assert (fxkiln.compile(layer, (x,), precision="int8", target=cuda)(x) - layer(x)).abs().max() < 0.05


class Siblings(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Linear(1100, columns, bias=False) for columns in (72, 24, 9))

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@pytest.mark.parametrize(
    ("target", "example"),
    [
        ("cuda:sm_80", 2),
        pytest.param("cuda:sm_80", 40, marks=slow),
        pytest.param("vulkan:llvmpipe", 2, marks=slow),
    ],
    indirect=["target"],
)
def test_deep_siblings_share_a_launch_at_any_number_of_rows(target, example):
    torch.manual_seed(example)
    model, rows = Siblings(), ({0: torch.export.Dim("rows")},)
    module = fxkiln.compile(
        model, (torch.randn(example, 1100),), dynamic_shapes=rows, precision="int4", target=target
    )
    assert len(products(module)) == 1
    for count in (1, 5, 70):
        x = torch.randn(count, 1100)
        x[1:2], x[2:3, 700], x[3:4, -1] = 0, torch.nan, torch.inf
        for got, layer in zip(module(x), model.layers, strict=True):
            want = linear_reference(x, layer.weight, Narrowing("int4", module.report.target)).float()
            torch.testing.assert_close(got, want, atol=1e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize("precision", [pytest.param("int8", marks=slow), "int4"])
@pytest.mark.parametrize(
    "name",
    [
        "cuda:sm_80",
        "vulkan:nvidia",
        *(pytest.param(f"vulkan:{each}", marks=slow) for each in ("amd", "mobile")),
    ],
)
def test_large_tiles_are_valid_and_do_not_spill(name, precision):
    if binaries.find_tool("ptxas" if name.startswith("cuda") else "spirv-val") is None:
        pytest.skip("the tool that checks binaries is not installed")
    layer = torch.nn.Linear(1024, 2048)
    graphs = {f"rows{rows}": fxkiln.capture(layer, (torch.randn(rows, 1024),)) for rows in (1, 4, 2048)}
    findings = binaries.examine(_stages.lower(graphs, name, precision=precision))
    assert findings.problems == []
    assert (findings.tensor_core_flops > 0.99 * findings.flops) == (name != "vulkan:mobile")
