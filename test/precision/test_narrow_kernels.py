"""Every kernel gives the sums of its rounded operands, whichever instruction it has."""

import os
import platform
import random
import shlex
import subprocess

import numpy as np
import pytest
import torch
from kernel_cases import SEEDS
from narrow_cases import Cases, Convolution, Linear, Narrowing, linear_reference

import fxkiln
from fxkiln._base import machine
from fxkiln._compiler import driver
from fxkiln.pipelines import parse_target

PRECISIONS = ["bf16", "int8", "int4"]
X86 = ["host", "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "alderlake", "cascadelake", "znver4"]
ARM_RUNNER = shlex.split(os.environ.get("FXKILN_ARM_RUNNER", ""))
slow = pytest.mark.slow
FEW_SEEDS = SEEDS[::6]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def skip_unless_it_runs(target):
    needs = parse_target(target)
    if needs.kind == "cpu" and (needs.arch != platform.machine() or machine.missing_features(needs.features)):
        pytest.skip(f"this machine cannot run {target}")


def check(cases, precision, target):
    skip_unless_it_runs(target)
    threads = 2 if target.startswith("cpu") else None
    module = fxkiln.compile(cases, cases.inputs, precision=precision, target=target, threads=threads)
    assert precision in {each.precision for each in module.report.narrowed}
    cases.check(module(*cases.inputs), module.report)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_on_this_processor(precision):
    check(Cases(PRECISIONS.index(precision)), precision, "cpu")


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_largest_bytes_do_not_overflow_avx2(precision):
    cases = Cases(3, ["rows", "one row"])
    for layer, x in zip(cases.layers, cases.inputs, strict=True):
        layer.weight[:3], x[0] = torch.tensor([[1], [-1], [0]]), -3
        layer.weight[2, 0] = 1
        # Neighbours of 63.5 steps each, which both round up, and then the largest of opposite signs.
        x[-1, 32:] = torch.tensor([3, -3]).repeat(x.shape[1])[32 : x.shape[1]]
    check(cases, precision, "cpu:x86-64-v3")


@pytest.mark.parametrize("processor", ["cascadelake", "znver4"])
def test_the_largest_and_least_groups_and_those_at_the_edge_of_a_scale(processor):
    cases = Cases(6, ["rows"])
    (layer,), (x,) = cases.layers, cases.inputs
    tops = [127.5, 127.49999, 127.0, 128.0, 63.75, 1e-33, 2.0**-100, 1e30, 1e38, 0.0]
    x = torch.rand(2 * len(tops), x.shape[1]) * 2 - 1
    x[:, ::16], x[1::2] = 1, x[1::2].sign()
    x *= torch.tensor([[sign * top] for top in tops for sign in (-1, 1)])
    layer.bias.zero_()
    layer.weight[:2] = torch.tensor([[1e-3], [-1e-3]])
    x[2 * tops.index(1e38) :][:2, 16:] *= 1e-3
    # Only a sum with a binary scale is sure to be finite before the weights' own scale is applied.
    narrowing = Narrowing("int8", f"cpu:{processor}")
    x = x if narrowing.has_binary_scales else x[x.abs().amax(1) < 1e35]
    skip_unless_it_runs(narrowing.target)
    got = fxkiln.compile(layer, (x,), precision="int8", target=narrowing.target)(x)
    want = linear_reference(x, layer.weight, narrowing)
    assert ((got - want).abs() <= 5e-6 * want.abs().amax(1, keepdim=True)).all()


@slow
@pytest.mark.parametrize("seed", FEW_SEEDS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("processor", X86)
def test_on_each_x86(processor, precision, seed):
    check(Cases(10 + seed), precision, f"cpu:{processor}")


@slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_avx_vnni_kernels_in_avx512s_encoding(precision, monkeypatch):
    """No processor that has only the one can run the other, but they are the same instruction."""
    if "avx512vnni" not in machine.present_features():
        pytest.skip("this machine lacks AVX-512 VNNI")
    cases = Cases(4)
    lowered = fxkiln.capture(cases, cases.inputs).lower("cpu:alderlake", precision=precision)
    assert "vpdpbusd.256" in lowered.mlir
    lowered.compile()
    generate = driver.generate
    monkeypatch.setattr(
        driver, "generate", lambda code, _, *rest, **more: generate(code, parse_target("cpu"), *rest, **more)
    )
    monkeypatch.setattr(machine, "missing_features", lambda _: [])
    cases.check(lowered.compile().load()(*cases.inputs), lowered.report)


@pytest.mark.parametrize(
    "precision", [pytest.param("bf16", marks=slow), pytest.param("int8", marks=slow), "int4"]
)
def test_a_few_on_a_gpu(each_gpu, precision):
    check(Cases(5, ["one row", "window"]), precision, each_gpu)


@slow
@pytest.mark.parametrize("seed", FEW_SEEDS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_all_on_a_gpu(each_gpu, precision, seed):
    check(Cases(20 + seed), precision, each_gpu)


@pytest.mark.skipif(not ARM_RUNNER, reason="FXKILN_ARM_RUNNER is not set")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("processor", "instructions"),
    [("aarch64", {}), ("neoverse-n1", {"int": "sdot"}), ("neoverse-v1", {"int": "usmmla", "bf1": "bfdot"})],
)
def test_on_arm(tmp_path, processor, instructions, precision):
    cases = Cases(len(processor) + PRECISIONS.index(precision))
    lowered = fxkiln.capture(cases, cases.inputs).lower(f"cpu:{processor}", precision=precision)
    assert instructions.get(precision[:3], "") in lowered.mlir
    lowered.compile().save(tmp_path / "m.vmfb")
    names = [[f"y{i}_{j}.npy" for j in range(len(each))] for i, each in enumerate(cases(*cases.inputs))]
    flags = ["--device=local-task", "--function=main", "--module=m.vmfb", "--parameters=model=m.irpa"]
    for number, x in enumerate(cases.inputs):
        np.save(tmp_path / f"x{number}.npy", x.numpy())
        flags += [f"--input=@x{number}.npy", *(f"--output=@{name}" for name in names[number])]
    subprocess.run([*ARM_RUNNER, *flags], cwd=tmp_path, check=True)
    cases.check(
        [[torch.from_numpy(np.load(tmp_path / name)) for name in each] for each in names], lowered.report
    )


@pytest.mark.parametrize("example", [pytest.param(2, marks=slow), pytest.param(8, marks=slow), 40])
def test_any_number_of_rows(example):
    layer = Linear(70, 50, bias=False)
    rows = {"input": {0: torch.export.Dim("rows")}}
    module = fxkiln.compile(
        layer, (torch.randn(example, 70),), dynamic_shapes=rows, precision="int4", threads=2
    )
    for count in (1, 5, 6, 7, 131, 400):
        x = torch.randn(count, 70)
        torch.testing.assert_close(
            module(x), linear_reference(x, layer.weight, Narrowing("int4")).float(), atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 12))])
def test_tiles_pass_over_the_padding_of_images_of_any_size(seed):
    pick = random.Random(seed).choice
    window = {"stride": pick([1, 2]), "padding": (pick([1, 2, 4]), pick([0, 1])), "dilation": pick([1, 2])}
    groups = pick([1, 2])
    layer = Convolution(pick([20, 32, 48]) * groups, 24 * groups, (pick([2, 3]), 3), groups=groups, **window)
    sizes = {"input": dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)} if seed % 2 == 0 else None
    shapes = [(2, 9, 17), (3, 7, 8), (2, 8, 40)]
    inputs = [torch.randn(n, layer.in_channels, h, w) for n, h, w in shapes[: 3 if sizes else 1]]
    module = fxkiln.compile(layer, (inputs[0],), dynamic_shapes=sizes, precision="int8", threads=2)
    for x in inputs:
        (want,) = layer.reference(x, {layer.weight: Narrowing("int8")}, None)
        torch.testing.assert_close(module(x), want.float(), atol=1e-5, rtol=0)


def test_one_whole_group_and_a_short_one_each_have_their_own_scales():
    layer, x = Linear(50, 40, bias=False), torch.randn(7, 50)
    want = linear_reference(x, layer.weight, Narrowing("int4")).float()
    torch.testing.assert_close(fxkiln.compile(layer, (x,), precision="int4")(x), want, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("rows", "precision"), [(1, "int4"), (3, "int8")])
def test_few_rows_against_weights_that_are_prefetched(rows, precision):
    layer, x = Linear(1100, 200, bias=False), torch.randn(rows, 1100)
    want = linear_reference(x, layer.weight, Narrowing(precision)).float()
    torch.testing.assert_close(fxkiln.compile(layer, (x,), precision=precision)(x), want, atol=1e-5, rtol=0)


def test_a_graph_in_bf16_uses_the_instruction_unasked(matches_eager):
    def products(x, y, odd):
        return x @ y, x.t() @ x, y @ y.t(), (x * 2) @ y[:, 1:], odd @ odd.t(), odd.t() @ odd

    inputs = (torch.randn(shape).bfloat16() for shape in ((37, 24), (24, 50), (11, 9)))
    kinds = [dispatch.kind for dispatch in matches_eager(products, *inputs).report.dispatches]
    has_it = not {"avx512bf16", "bf16"}.isdisjoint(machine.present_features())
    assert kinds.count("matmul_bf16") == 5 * has_it
