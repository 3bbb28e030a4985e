"""Attention's masks, its decoding and its gradients, against eager."""

import math

import pytest
import torch
from attention_cases import (
    causal,
    decoding_cases,
    gradient_cases,
    large_cases,
    masked_cases,
    operands,
    sdpa,
    under,
)

import fxkiln

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
GROUPS = {"masked": masked_cases, "decoding": decoding_cases, "gradient": gradient_cases}
QUICK = ("sinks", "finite_empty_rows", "positions", "cache", "empty_cache")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def applied(report, name):
    return sum(
        count for summary in report.passes if summary.name == name for count in summary.applied.values()
    )


def test_a_case_of_each_sort_on_cuda(check_cases, cuda, declared_bounds):
    cases = masked_cases(F16) | decoding_cases(F16)
    check_cases({name: cases[name] for name in QUICK}, cuda)


@pytest.mark.slow
def test_a_case_of_each_sort_on_vulkan(check_cases, vulkan):
    cases = masked_cases(F32) | decoding_cases(F32) | gradient_cases(F32)
    check_cases({name: cases[name] for name in (*QUICK, "empty_rows_are_nan", "causal_grouped")}, vulkan)


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_80", F16), ("sm_80", F32), ("sm_75", F16), ("sm_90a", BF16)]
)
def test_every_case_on_cuda(check_cases, cuda_as, declared_bounds, group, arch, dtype):
    check_cases(GROUPS[group](dtype), cuda_as(arch))


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("dtype", [F32, F16])
def test_every_case_on_vulkan(check_cases, vulkan, group, dtype):
    check_cases(GROUPS[group](dtype), vulkan)


def test_a_case_of_each_sort_on_wgmma(check_cases, cuda_as, declared_bounds):
    cases = masked_cases(F16) | large_cases(F16)
    check_cases({name: cases[name] for name in ("empty_rows", "by_token")}, cuda_as("sm_90a"))


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", BF16), ("sm_90a", F16)])
def test_large_heads_and_many_blocks(check_cases, cuda_as, declared_bounds, arch, dtype):
    check_cases(large_cases(dtype), cuda_as(arch))


@pytest.mark.slow
def test_dynamic_sizes_on_wgmma(cuda_as, declared_bounds):
    attend = under(lambda i, j, at: j <= at[:, None])
    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")

    def arguments(queries, keys):
        return *operands(F16, queries, keys, heads=2, depth=64), torch.randint(-9, keys, (queries,)).sort()[0]

    graph = fxkiln.capture(
        lambda q, k, v, at: attend(q, k, v, at),
        arguments(200, 300),
        dynamic_shapes=({2: queries}, {2: keys}, {2: keys}, {0: queries}),
    )
    module = fxkiln.compile(graph, target=cuda_as("sm_90a"))
    assert [dispatch.kind for dispatch in module.report.dispatches] == ["attention_wgmma"]
    for *qkv, at in (arguments(*sizes) for sizes in ((200, 300), (1, 1), (129, 77), (3, 513))):
        torch.testing.assert_close(
            module(*qkv, at).float(), attend(*(x.float() for x in qkv), at), atol=5e-3, rtol=5e-3
        )


def test_gradients_on_a_cpu(check_cases):
    check_cases({"causal": gradient_cases(F32, length=403)["causal_grouped"]})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F32, BF16, torch.float64])
def test_every_gradient_on_a_cpu(check_cases, dtype):
    check_cases(gradient_cases(dtype, length=1101))


@pytest.mark.slow
def test_every_mask_is_recognised():
    graphs = {name: fxkiln.capture(*case) for name, case in masked_cases(F16).items()}
    for name, graph in graphs.items():
        assert applied(graph.lower("cuda:sm_80").report, "skip-hidden-keys") == 1, name


@pytest.mark.slow
def test_dynamic_lengths_and_a_bound_that_is_an_argument(matches_eager, each_gpu):
    attend = under(lambda i, j, past: (j <= i + past) & (j > i + past - 100))
    queries, keys, dynamic = torch.export.Dim("queries"), torch.export.Dim("keys"), torch.export.Dim.DYNAMIC

    def arguments(queries, keys, past):
        return *operands(F32, queries, keys, heads=4, shared=2), past

    module = matches_eager(
        lambda q, k, v, past: attend(q, k, v, past),
        *arguments(3, 600, 300),
        also=[arguments(*sizes) for sizes in ((1, 1, 0), (70, 333, 200), (2, 130, 900))],
        dynamic_shapes=({2: queries}, {2: keys}, {2: keys}, dynamic),
        target=each_gpu,
    )
    assert (applied(module.report, "skip-hidden-keys"), applied(module.report, "spread-attention")) == (1, 2)


@pytest.mark.slow
def test_a_hidden_nan_reaches_the_result_only_if_its_tile_is_read(cuda):
    q, k, v = operands(F32, 200, 200)
    v[0, 0, 199, 3] = math.nan
    want = causal(q, k, v)
    skipping, reading = (
        fxkiln.compile(causal, (q, k, v), target=cuda, skip=skip)(q, k, v)
        for skip in ([], ["skip-hidden-keys"])
    )
    assert torch.equal(reading.isnan(), want.isnan())
    assert skipping[0, 0, 199, 3].isnan() and not skipping[0, 0, :128].isnan().any()


@pytest.mark.slow
def test_huge_scores_in_halves(check_cases, cuda):
    """A scale that is folded into the exponential must not round the maximum away from its own score."""
    cases = {f"by_{n}": (sdpa, operands(F32, 20, 140)) for n in (3, 4, 5, 9)}
    for name, (_, (q, k, v)) in cases.items():
        cases[name] = sdpa, tuple(x.to(BF16) for x in (q * 10 ** int(name[3:]), k * 10 ** int(name[3:]), v))
    check_cases(cases, cuda)
