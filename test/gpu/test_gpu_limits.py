"""Sizes at and beyond a device's limits, guards, and kernels that share a launch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import fxkiln
from gpu_check.cases import CASES, Case


def test_a_tensor_beyond_one_binding_and_one_axis_of_workgroups(vulkan):
    """Lavapipe binds at most 128 MiB, and launches at most 65,535 workgroups along an axis."""
    rows = 135_000
    x = np.random.default_rng(0).integers(100, size=(rows, 1024), dtype=np.int8)
    module = Case("elementwise", lambda x, i: (x + 1, x[i]), f"{rows}x1024xi8 3xi64").capture().lower(vulkan)
    picked = np.array([0, rows - 1, 131_073])
    added, gathered = module.compile().load()(x, picked)
    assert np.array_equal(added, x + 1)
    assert np.array_equal(gathered, x[picked])


def test_more_elements_than_32_bits_can_index_are_refused(vulkan):
    def outer_sum(x):
        return (x[:, None] + x).flatten().cumsum(0)[-1:]

    with pytest.raises(fxkiln.UnsupportedOpError, match="a GPU kernel can index"):
        Case("scan", outer_sum, "50000xi8").capture().lower("cuda:sm_80")
    pairs = Case("rows", lambda x: (x[:, None] * x).amax(), "mxf32").capture().lower(vulkan).compile().load()
    assert pairs(np.arange(5, dtype=np.float32)) == 16
    with pytest.raises(fxkiln.CallError, match="too many elements"):
        pairs(np.zeros(50_000, np.float32))


def test_the_portable_profile_computes_halves_without_f16_and_refuses_f64(run_case, vulkan):
    assert run_case(CASES["layer_norm_f16"], "vulkan:portable") == ["rows"]
    with pytest.raises(fxkiln.UnsupportedOpError, match="the target has no f64"):
        CASES["rows_f64"].capture().lower("vulkan:portable")


def test_a_failed_guard_leaves_arguments_unchanged(vulkan):
    module = CASES["update"].capture().lower(vulkan).compile().load()
    weight, table = torch.ones(5, 16), torch.ones(9, 16)
    with pytest.raises(fxkiln.CallError, match="index out of range"):
        module(weight, table, torch.tensor([0, 1, 2, 3, 9]))
    assert weight.eq(1).all()
    module(weight, table, torch.tensor([0, 1, 2, 3, -9]))
    assert weight.eq(0).all()


def test_only_independent_kernels_share_a_launch(vulkan, matches_eager):
    def step(a, b, c):
        seen = a.flip(0) * 2
        a.add_(1)
        b.mul_(3)
        c.sub_(seen.roll(1)[:5])
        return seen, b.sum()

    calls = [(torch.randn(700), torch.randn(3, 4), torch.randn(5)) for _ in range(3)]
    shared = matches_eager(step, *calls[0], also=calls[1:], target=vulkan)
    apart = fxkiln.capture(step, calls[0]).lower(vulkan, skip="group-kernels")
    assert len(shared.report.dispatches) < len(apart.report.dispatches)


def any_size(x, y):
    product = x @ y
    return product.softmax(-1), product.sum(0), x.cumsum(1)


@pytest.fixture(scope="module")
def dynamic(vulkan):
    m, k, n = (Dim(name) for name in "mkn")
    example = torch.zeros(70, 50), torch.zeros(50, 21)
    return fxkiln.compile(any_size, example, dynamic_shapes=({0: m, 1: k}, {0: k, 1: n}), target=vulkan)


@settings(max_examples=30)
@given(*[st.integers(1, 140)] * 3)
def test_one_module_serves_every_size(dynamic, assert_close, m, k, n):
    generator = torch.Generator().manual_seed(m)
    x, y = (torch.randn(shape, generator=generator) for shape in ((m, k), (k, n)))
    assert_close(dynamic(x, y), any_size(x, y))
