"""All that release 0.1.0 offered is still offered. More may be added."""

import pytest
import torch
from public_interface import INPUTS, offered

import fxkiln

TORCH_PASSES = "fold-constants simplify-layout fuse-layer-norm fuse-softmax fuse-gelu"
SKIPPABLE = f"""{TORCH_PASSES} inline-maps fuse-attention sparse-updates winograd fuse-nodes fuse-windows
    group-kernels"""
# With something that the text of each stage holds.
STAGES = {
    "graph": "def forward",
    **dict.fromkeys(f"torch decompose-addmm {TORCH_PASSES} check-backend-contract".split(), "torch.aten."),
    **dict.fromkeys(["generate-kernels", "stream"], "stream.executable"),
    **dict.fromkeys(
        ["executable-sources", "executable-configurations", "executable-targets"], "hal.executable"
    ),
    "hal": "hal.executable.binary",
    "vm": "vm.module",
}
# The names that each target goes by.
TARGETS = {
    "cpu": "host",
    "cpu:x86-64": "x86-64 x86_64",
    "cpu:aarch64": "aarch64 arm64",
    "cuda:sm_75": "sm_75 turing t4",
    "cuda:sm_80": "sm_80 sm_87 ampere a100",
    "cuda:sm_86": "sm_86",
    "cuda:sm_89": "sm_89 ada",
    "cuda:sm_90": "sm_90 hopper h100 h200",
    "cuda:sm_100": "sm_100 sm_103 sm_110 b200",
    "cuda:sm_120": "sm_120 sm_121",
}
OTHER_TARGETS = {
    "cpu": "x86-64-v3 x86-64-v4 znver3 neoverse-n1",
    "vulkan": """nvidia amd mobile portable llvmpipe pascal volta turing ampere ada sm_86 a100 rtx4090
        rdna3 cdna2 gfx1100 rx7900xtx mi300x valhall4 mali-g715 adreno vp_android_baseline_2022
        llvmpipe-sm_75 llvmpipe-sm_80 llvmpipe-sm_86 llvmpipe-sm_89 llvmpipe-sm_90 llvmpipe-sm_100
        llvmpipe-sm_120""",
}


@pytest.fixture(scope="module")
def graph():
    return fxkiln.capture(lambda x: x + 1, (torch.ones(4),))


def test_names_parameters_attributes_and_flags():
    released = dict(line.split(": ") for line in (INPUTS / "interface.txt").read_text().splitlines())
    now = offered()
    lost = {name: set(facts.split()) - set(now.get(name, ())) for name, facts in released.items()}
    assert {name: facts for name, facts in lost.items() if facts} == {}


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "vulkan:llvmpipe"])
def test_options_and_skip_names(graph, target):
    options = {"skip": SKIPPABLE.split(), "tf32": True, "keep_f32": (), "cache": False}
    assert graph.lower(target, profile=target == "cpu", **options).report.dispatches


def test_stage_names(command, tmp_path):
    (tmp_path / "sum.txt").write_text(
        'def forward(self, x: "f32[4]"):\n    y: "f32[4]" = torch.add(x, 1)\n    return (y,)\n'
    )
    for stage, text in STAGES.items():
        assert text in command("compile", "sum.txt", "--compile-to", stage).out, stage
    for stage in ("end", "vmfb"):
        command("compile", "sum.txt", "--compile-to", stage, "-o", f"{stage}.vmfb")
        assert fxkiln.load(f"{stage}.vmfb")(torch.ones(4))[0].tolist() == [2] * 4


def test_target_names(graph):
    for target, names in TARGETS.items():
        for name in names.split():
            assert graph.lower(f"{target.partition(':')[0]}:{name}").report.target == target
    for kind, names in OTHER_TARGETS.items():
        for target in (kind, *(f"{kind}:{name}" for name in names.split())):
            assert graph.lower(target).report.target.startswith(kind)
    assert graph.lower("cuda").report.target.startswith("cuda:sm_")
