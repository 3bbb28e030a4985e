"""Vulkan's cooperative matrices: which devices get them, and what the others run instead.

The bundle's tests run their kernels on lavapipe under the validation layer.
"""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import fxkiln
from fxkiln._runtime import discovery
from fxkiln._runtime.program import CompiledProgram
from fxkiln._runtime.vulkan import matrices
from fxkiln.passes.gpu.instructions import INSTRUCTIONS
from fxkiln.pipelines import gpu
from gpu_check import binaries
from gpu_check.cases import CASES, HALVES

RDNA3 = {
    "cooperativeMatrix": "yes",
    "cooperativeMatrices": "i8.16x16x16 f16.16x16x16 bf16.16x16x16",
    "shaderBFloat16CooperativeMatrix": "no",
    "subgroupSizeControl": "yes",
    "requiredSubgroupSizeStages": "0x00000020",
    "minSubgroupSize": "32",
    "maxSubgroupSize": "64",
}


def kinds(report):
    return [each.kind for each in report.dispatches if not each.at_load]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, vulkan):
    """The path of a module, an argument, and the result."""
    torch.manual_seed(0)
    model, x = torch.nn.Linear(24, 9).half(), torch.randn(5, 24).half()
    path = tmp_path_factory.mktemp("cooperative") / "linear.vmfb"
    fxkiln.capture(model, (x,)).lower(vulkan).compile().save(path)
    return path, x.numpy(), model.float()(x.float()).detach().numpy()


def test_lavapipe_lists_what_its_profile_uses(vulkan):
    facts = next(device.facts for device in discovery.devices("vulkan") if device.target == vulkan)
    assert matrices.features(facts) == set(gpu.VULKAN["llvmpipe"].features)


def test_every_feature_of_a_profile_has_an_instruction():
    offered = {feature for device in gpu.VULKAN.values() for feature in device.features}
    assert offered == {each.feature for each in INSTRUCTIONS if each.engine == "coop"}


def test_a_device_has_a_matrix_only_if_kernels_can_use_it():
    assert matrices.features(RDNA3) > {name for name in gpu.VULKAN["amd"].features if "bf16" not in name}
    assert not any("bf16" in name for name in matrices.features(RDNA3))
    assert not matrices.features(RDNA3 | {"minSubgroupSize": "64"}) & set(gpu.VULKAN["amd"].features)
    assert not matrices.features(RDNA3 | {"cooperativeMatrix": "no"})
    assert not matrices.features(RDNA3 | {"requiredSubgroupSizeStages": "0x00000010"})
    assert not matrices.features({})


def test_a_saved_module_uses_them_where_it_can(saved):
    path, x, want = saved
    module = fxkiln.load(path)
    assert kinds(module.report) == ["matmul_coop"]
    np.testing.assert_allclose(module(x), want, atol=2e-3)


@pytest.mark.parametrize("bits", [128, 512], ids=["no matrices", "another subgroup size"])
def test_a_saved_module_works_on_a_device_without_them(saved, tmp_path, bits):
    path, x, want = saved
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys, numpy, fxkiln; run = fxkiln.load(sys.argv[1]); print(run.report.notes)\n"
        "numpy.save('y.npy', run(numpy.load('x.npy'))); print([each.kind for each in run.report.dispatches])"
    )
    env = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(bits)}
    printed = subprocess.check_output([sys.executable, "-c", script, path], env=env, cwd=tmp_path, text=True)
    assert "lacks cooperativeMatrix.f16.8x8x8.subgroup8" in printed and "['matmul']" in printed
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), want, atol=2e-3)


def test_the_second_program_is_compiled_when_a_device_needs_it(vulkan, monkeypatch, matches_eager):
    monkeypatch.setattr(matrices, "features", lambda facts: set())
    module = matches_eager(torch.mm, torch.randn(5, 24).half(), torch.randn(24, 9).half(), target=vulkan)
    assert kinds(module.report) == ["matmul"]


def test_a_file_with_two_programs_is_version_2_and_round_trips(saved):
    data = saved[0].read_bytes()
    assert data[-12:] == b"\x02\0\0\0fxkiln\r\n"
    CompiledProgram.read(saved[0]).write(again := io.BytesIO())
    assert again.getvalue() == data


@pytest.mark.parametrize("target", ["vulkan:mobile", "vulkan:portable", "vulkan:ampere-plain"])
def test_some_targets_have_none(target):
    assert kinds(CASES["matmul_plain_f16"].capture().lower(target).report) == ["matmul"]


def test_barriers_order_shared_memory_in_vulkans_model(tmp_path):
    """Lavapipe is right without this, and neither spirv-val nor the validation layer asks for it."""
    if not (disassembler := binaries.find_tool("spirv-dis")):
        pytest.skip("spirv-dis is not installed")
    lowered = CASES["matmul_plain_f16"].capture().lower("vulkan:amd")
    lowered.compile(iree_flags=[f"--iree-hal-dump-executable-binaries-to={tmp_path}"])
    (path,) = tmp_path.glob("*.spv")
    lines = [line.split() for line in subprocess.check_output([disassembler, path], text=True).splitlines()]
    shared = {line[0] for line in lines if "OpAccessChain" in line and "Workgroup" in line[3]}
    accesses = [line for line in lines if shared.intersection(line[1:])]
    assert len(accesses) >= len(shared) > 0 and all(line[-1] == "NonPrivatePointer" for line in accesses)
    available_and_visible = 0x2000 | 0x4000
    assert {line[-1] for line in lines if "OpControlBarrier" in line} == {
        f"%uint_{available_and_visible | 0x108}"
    }


@pytest.mark.parametrize("profile", ["nvidia", "amd"])
@pytest.mark.slow
def test_every_product_of_halves_uses_them(profile):
    for name, case in HALVES.items():
        assert f"{case.kind}_coop" in kinds(case.capture().lower(f"vulkan:{profile}").report), name
