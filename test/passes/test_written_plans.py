"""A plan that is written in a .loops file is followed, or refused with the reason."""

import re

import pytest

from fxkiln.passes.cpu import instructions as cpu_instructions
from fxkiln.passes.gpu import instructions as gpu_instructions
from fxkiln.tools import opt

CPU, GPU = "cpu:x86-64-v3", "cuda:sm_80"
PRODUCT = """
def main(x: {stored}[48, 64], z: {stored}[64, 64]):
    y = output({stored}[48, 64])
    with Contraction(b < 1, m < 48, n < 64, dtype="{computed}", k=[k < 64]):
        lhs = x[m, k]
        rhs = z[k, n]
        y[m, n] = result
    return y
"""
TWO_MAPS = """
def main(x: f32[4096]):
    y = output(f32[4096])
    with Map([i < 4096]{plan}):
        y[i] = sqrt(x[i])
    z = output(f32[4096])
    with Map([i < 4096]):
        z[i] = x[i] * x[i]
    return y, z
"""


@pytest.fixture
def run(command, tmp_path):
    def run(text, *flags, status=0):
        (tmp_path / "a.loops").write_text(text)
        outcome = command("a.loops", *flags, program=opt.main, status=status)
        return outcome.err if status else outcome.out

    return run


@pytest.fixture
def planned(run):
    """A product's text after choose-plans, with some fields of its plan replaced."""

    def planned(target, stored="f32", flags=(), **edits):
        text = PRODUCT.format(stored=stored, computed="f64" if stored == "f64" else "f32")
        text = run(text, "--pack-operands", "--choose-plans", "--target", target, *flags)
        for name, value in edits.items():
            text = re.sub(
                r"Plan\(", f"Plan({name}={value!r}, ", re.sub(rf", {name}=\w+|{name}=[^ ]+, ", "", text)
            )
        return text

    return planned


def test_a_cpu_follows_an_edited_tile(run, planned):
    edits = {"tile_rows": 3, "tile_vectors": 1, "block_rows": 12}
    fused = run(planned(CPU, **edits), "--choose-plans", "--emit-kernels")
    # Three sums, in a loop that is unrolled four times.
    assert len(re.findall(r"fma .*: vector<8xf32>", fused)) == 12
    unfused = run(planned(CPU, instruction="baseline.f32", **edits), "--emit-kernels")
    assert "fma " not in unfused and len(re.findall(r"mulf .*: vector<4xf32>", unfused)) == 12


def test_a_gpu_follows_an_edited_tile(run, planned):
    edits = {"instruction": "mma.m16n8k8.f16", "rows": 48, "columns": 16, "down": 3, "across": 1}
    emitted = run(planned(GPU, "f16", **edits), "--choose-plans", "--emit-kernels")
    assert "workgroup_size = [96, 1, 1]" in emitted
    assert set(re.findall(r"mma.sync.aligned.(\w+)", emitted)) == {"m16n8k8"}


def test_a_node_with_a_plan_keeps_its_own_launch(run):
    emitted = run(
        TWO_MAPS.format(plan=", plan=GpuMapPlan(threads=32, width=1)"),
        *("--target", GPU, "--group-kernels", "--choose-plans", "--emit-kernels"),
    )
    assert "workgroup_size = [32, 1, 1]" in emitted


@pytest.mark.parametrize("step", ["--choose-plans", "--emit-kernels"])
@pytest.mark.parametrize(
    ("target", "edits", "reason"),
    [
        (CPU, {"instruction": "avx512.f32"}, "instruction must be 'fma3.f32' or 'avx.f32' or 'baseline.f32'"),
        (CPU, {"tile_rows": 0}, "tile_rows must be a whole number, at least 1"),
        (CPU, {"block_rows": 7}, "block_rows must be a multiple of 6"),
        (CPU, {"block_depth": 16}, "stores_from_registers needs the whole depth"),
        (CPU, {"block_columns": 4096}, "bytes of scratch memory"),
        (GPU, {"instruction": "mma.m16n8k8.tf32"}, "instruction must be 'fma.f32'"),
        (GPU, {"rows": 9}, "a tile must be whole blocks of"),
        (GPU, {"depth": 4096}, "bytes of shared memory"),
        (GPU, {"stages": 1}, "stages must be 4 or 3 or 2"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(run, planned, target, edits, reason, step):
    error = run(planned(target, **edits), step, status=2)
    assert re.search(r"cannot follow \wpuProductPlan\(", error) and reason in error


def test_a_plan_of_another_kind_is_refused(run):
    text = TWO_MAPS.format(plan=", plan=GpuMapPlan(threads=32, width=1)")
    assert "this node takes a CpuMapPlan" in run(text, "--target", CPU, "--choose-plans", status=2)


def test_a_panel_width_that_the_operand_does_not_have_is_refused(run, planned):
    text = planned(CPU).replace('dtype="f32"', 'dtype="f32", panel_width=16')
    assert "rhs must load from panels of 16 columns" in run(text, "--emit-kernels", status=2)


def test_the_members_of_a_group_share_one_size_of_workgroup(run):
    text = run(TWO_MAPS.format(plan=""), "--target", GPU, "--group-kernels", "--choose-plans")
    error = run(text.replace("threads=128", "threads=64", 1), "--emit-kernels", status=2)
    assert "member 1 must have the first one's number of threads" in error
    text = text.replace("Map([i < 4096]", "Map([i < 4096], plan=GpuMapPlan(threads=128, width=1)", 1)
    assert "belongs in its GroupPlan" in run(text, "--emit-kernels", status=2)


def test_every_instruction_of_floats_is_the_first_choice_somewhere(planned):
    processors = ("x86-64-v4", "x86-64-v3", "sandybridge", "x86-64-v2", "neoverse-n1")
    texts = [planned(f"cpu:{name}", dtype) for name in processors for dtype in ("f32", "f64")]
    texts += [planned(GPU, dtype) for dtype in ("f16", "bf16", "f32", "f64")]
    texts += [planned("cuda:sm_75", "f16"), planned(GPU, flags=["--tf32"])]
    texts += [planned("cuda:sm_90a", dtype) for dtype in ("f16", "bf16")]
    texts += [planned("vulkan:nvidia", dtype) for dtype in ("f16", "bf16")]
    texts += [planned("vulkan:llvmpipe", "f16")]
    rows = (*cpu_instructions.INSTRUCTIONS, *gpu_instructions.INSTRUCTIONS)
    # The tests of precision see to the others.
    of_floats = sorted(r.name for r in rows if not r.name.endswith(("i8", "avx512.bf16", "neon.bf16")))
    assert sorted(re.findall(r'instruction="(.+?)"', "".join(texts))) == of_floats
