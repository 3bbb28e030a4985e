"""CUDA's tensor-core kernels, on the double."""

import pytest
import torch

from gpu_check.cases import CASES, HALVES, Case

QUICK = ("matmul_transposed_f16", "attention_causal_f16", "convolution_pooled_f16")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in HALVES]
)
def test_halves(name, run_case, cuda):
    assert any(kind.endswith("_mma") for kind in run_case(CASES[name], cuda))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul_linear_f16", "attention_f16"])
def test_without_asynchronous_copies(name, run_case, cuda_as):
    assert run_case(CASES[name], cuda_as("sm_75")) == [f"{CASES[name].kind}_mma"]


def test_tf32_is_an_option(run_case, cuda):
    # One operand is contiguous along k and the other is not, and the two are loaded differently.
    case = Case("matmul", torch.mm, "24x40xf32 40x32xf32")
    assert run_case(case, cuda, tolerance=2e-3, tf32=True) == ["matmul_mma"]
    assert [dispatch.kind for dispatch in case.capture().lower("cuda:sm_80").report.dispatches] == ["matmul"]


@pytest.mark.parametrize(
    ("function", "types", "kind"),
    [
        (lambda x, w: x.float() @ w.float(), "32x32xf16 32x32xf16", "matmul_mma"),
        (lambda x, w: (x * 3) @ w, "32x32xf16 32x32xf16", "matmul_mma"),
        (lambda x, w: x.half() @ w.half(), "32x32xf32 32x32xf32", "matmul_mma"),
        (lambda x, w: x @ w.float(), "32x32xf32 32x32xf16", "matmul"),
        (lambda x, w: (x.float() * 3) @ w.float(), "32x32xf16 32x32xf16", "matmul"),
    ],
)
def test_operands_are_narrowed_only_where_eager_has_them_narrow(function, types, kind):
    assert Case(kind, function, types).capture().lower("cuda:sm_80").report.dispatches[-1].kind == kind
