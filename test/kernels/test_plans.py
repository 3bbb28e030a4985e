"""Any plan that a back end lists or accepts gives a correct kernel, and not only its first."""

import dataclasses
import random

import pytest
import torch
from kernel_cases import GENERATORS, SEEDS, cases_of
from narrow_cases import Cases
from torch.nn import functional as F

import fxkiln
from fxkiln._compiler import driver, pool, worker
from fxkiln.passes.codegen.planner import FixedPlan
from fxkiln.passes.cpu import instructions as cpu_instructions
from fxkiln.passes.cpu.backend import CpuBackend
from fxkiln.passes.gpu import instructions as gpu_instructions
from fxkiln.passes.gpu.backend import GpuBackend

INSTRUCTIONS = [each.name for each in (*cpu_instructions.INSTRUCTIONS, *gpu_instructions.INSTRUCTIONS)]
ALTERNATIVES = {
    "instruction": INSTRUCTIONS,
    "lhs_copy": [None, "rows", "columns"],
    "transposed_along": [None, 0, 1],
}
KINDS_ON_A_CPU = {"Map", "Rows", "Packed", "Attention"}
KINDS_ON_A_GPU = {"Map", "Rows", "Scan", "Contraction", "Windowed", "Attention", "Group"}


def listed(pick, backend, node, candidates):
    return pick.choice(candidates[1:] or candidates)


def edited(pick, backend, node, candidates):
    """Changes fields at random, and keeps each change that the back end accepts."""
    plan = pick.choice(candidates)
    for _ in range(0 if plan == FixedPlan() else 12):
        trial = with_an_edit(pick, plan)
        try:
            backend.check_plan(dataclasses.replace(node, plan=trial))
        except fxkiln.UsageError:
            continue
        plan = trial
    return plan if plan != candidates[0] else listed(pick, backend, node, candidates)


def with_an_edit(pick, plan):
    name = pick.choice(dataclasses.fields(plan)).name
    old = getattr(plan, name)
    if name in ALTERNATIVES:
        new = pick.choice(ALTERNATIVES[name])
    elif isinstance(old, tuple):
        new = tuple(with_an_edit(pick, member) if pick.random() < 0.5 else member for member in old)
    elif isinstance(old, bool):
        new = not old
    else:
        new = pick.choice([old * 2, old // 2, old * 3 // 2, old + 1, old - 1, old + 16, 0])
    return dataclasses.replace(plan, **{name: new})


@pytest.fixture
def planned_by(monkeypatch):
    """Runs the passes in this process, where `choose` picks each plan.

    Returns a set, which gathers the kinds of node that got another plan than their first.
    """
    run, lower = pool.run, driver.lower

    def run_here(job, *arguments, **options):
        return (
            worker.lower(lambda step: None, *arguments) if job == "lower" else run(job, *arguments, **options)
        )

    monkeypatch.setattr(pool, "run", run_here)
    monkeypatch.setattr(driver, "lower", lambda *a, **options: lower(*a, **options | {"cached": False}))

    def install(choose, seed):
        pick, varied = random.Random(seed), set()
        for backend_type in (CpuBackend, GpuBackend):

            def candidates(backend, node, original=backend_type.candidates):
                plans = list(original(backend, node))
                assert len(set(plans)) == len(plans)
                if (plan := choose(pick, backend, node, plans)) != plans[0]:
                    varied.add(type(node).__name__)
                yield plan

            monkeypatch.setattr(backend_type, "candidates", candidates)
        return varied

    return install


def every_kind(x, w, image, filters, q):
    expanded = F.conv2d(image, filters).relu()
    return (
        (x @ w).relu(),
        x.cos() @ w[:, :9],
        x.softmax(1).square().sum(0),
        q.amax(-1),
        x.cumsum(1),
        x.T.contiguous() * 2,
        w + 1,
        F.conv2d(expanded, image.new_ones(24, 1, 3, 3).cumsum(2), padding=1, groups=24),
        F.scaled_dot_product_attention(q, q.flip(2), q, is_causal=True),
    )


@pytest.mark.parametrize(
    ("dtype", "choose"), [(torch.float32, edited), (torch.float16, listed)], ids=["f32", "f16"]
)
@pytest.mark.parametrize("device", ["cpu", "cuda", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_every_kind_of_kernel_at_several_sizes(request, planned_by, assert_close, device, dtype, choose):
    def inputs(rows, tokens):
        shapes = (rows, 72), (72, 40), (1, 8, 13, 14), (24, 8, 1, 1), (1, 2, tokens, 24)
        return tuple(torch.randn(shape).to(dtype) for shape in shapes)

    torch.manual_seed(SEEDS[0])
    target, varied = (
        "cpu" if device == "cpu" else request.getfixturevalue(device),
        planned_by(choose, SEEDS[0]),
    )
    sizes = {0: torch.export.Dim("rows")}, None, None, None, {2: torch.export.Dim("tokens")}
    module = fxkiln.compile(every_kind, inputs(37, 70), target=target, dynamic_shapes=sizes)
    for arguments in (inputs(37, 70), inputs(2, 3), inputs(301, 133)):
        want = every_kind(*(x.float() for x in arguments))
        assert_close(module(*arguments), tuple(x.to(dtype) for x in want))
    assert varied >= (KINDS_ON_A_CPU if device == "cpu" else KINDS_ON_A_GPU)


@pytest.mark.parametrize("choose", [listed, edited])
@pytest.mark.parametrize("device", ["cpu", "cuda", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_random_programs(request, planned_by, check_cases, device, choose):
    target, varied = (
        "cpu" if device == "cpu" else request.getfixturevalue(device),
        planned_by(choose, SEEDS[0]),
    )
    check_cases(cases_of(GENERATORS, SEEDS[choose is edited :: 6]), target)
    assert varied >= {"Map", "Rows", "Attention"}


def test_the_first_plan_is_chosen_and_generated_once_for_a_repeated_layer(planned_by, monkeypatch):
    generated, planned, generate = [], [], CpuBackend.generate
    monkeypatch.setattr(CpuBackend, "generate", lambda *a: generated.append(a) or generate(*a))
    planned_by(lambda pick, backend, node, candidates: planned.append(node) or candidates[0], 0)

    def counts(layers):
        generated.clear(), planned.clear()
        model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(32, 2, 64) for _ in range(layers)))
        report = fxkiln.capture(model.eval(), (torch.randn(9, 1, 32),)).lower().report
        return len(planned), len(generated), len(report.dispatches)

    few, many = counts(3), counts(6)
    assert many[:2] == few[:2] and many[2] > 1.8 * few[2]


@pytest.mark.parametrize(("length", "spills"), [(40, {}), (400_003, {"spill": 1})])
def test_rows_too_long_for_scratch_memory_are_spilled_before_emission(matches_eager, length, spills):
    report = matches_eager(lambda x: x.softmax(1), torch.randn(17, length)).report
    assert [each.applied for each in report.passes if each.name == "spill-rows"] == [spills]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("choose", [listed, edited])
def test_narrow_products(planned_by, choose, precision):
    varied, cases = planned_by(choose, SEEDS[0]), Cases(SEEDS[0], ["rows", "few rows", "window", "chain"])
    module = fxkiln.compile(cases, cases.inputs, precision=precision, threads=2)
    with torch.no_grad():
        cases.check(module(*cases.inputs), module.report)
    assert varied & {"Tiled", "Packed"}
