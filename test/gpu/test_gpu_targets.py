"""The names of GPU targets, and which devices may run each."""

import pytest
import torch

import fxkiln
from fxkiln._runtime import discovery
from fxkiln._runtime.program import Requirements
from fxkiln.pipelines import gpu, parse_target

MOBILE = """vendor_id: 0x13b5
features: shaderFloat16=yes shaderInt8=yes shaderInt64=yes maxComputeSharedMemorySize=32768
subgroup: size=16 operations=0x0000000f minSubgroupSize=4
"""


def choose(monkeypatch, report, name):
    device = discovery.describe("vulkan", 0, {"name": "A GPU", "device_id": 1}, report)
    monkeypatch.setattr(discovery, "devices", lambda _: [device])
    target = parse_target(name)
    return discovery.choose(None, Requirements(target.name, target.kind, target.arch, target.features))


@pytest.mark.parametrize("arch", ["sm_90", "sm_90a", "sm_100"])
def test_a_module_declares_its_own_architecture(cuda_as, arch, tmp_path):
    x = torch.arange(5.0)
    fxkiln.capture(lambda x: x * 2, (x,)).lower(cuda_as(arch)).compile().save(tmp_path / "m.vmfb")
    assert f".target {arch}\n".encode() in (tmp_path / "m.vmfb").read_bytes()
    assert torch.equal(fxkiln.load(tmp_path / "m.vmfb")(x), x * 2)


@pytest.mark.parametrize("capability", ["8.9", "9.0", "10.0", "12.0"])
def test_only_hopper_runs_its_own_instructions(capability):
    entry = {"name": "A GPU", "device_id": 1}
    device = discovery.describe("cuda", 0, entry, f"- gpu-compute-capability: {capability}")
    lacks = discovery.shortfall(device, Requirements("cuda:sm_90a", "cuda", "sm_90a"))
    assert lacks == ["the instructions that only compute capability 9.0 has"] * (capability != "9.0")


def test_other_names():
    assert parse_target("cuda:h100").name == "cuda:sm_90"
    assert gpu.device_of(parse_target("vulkan:ampere")) is gpu.VULKAN["nvidia"]
    assert gpu.device_of(parse_target("vulkan:gfx1100")) is gpu.VULKAN["amd"]
    assert "compiled for vulkan:portable" in parse_target("vulkan").notes[0]
    assert parse_target("vulkan:llvmpipe-sm_80").name == "vulkan:llvmpipe"
    assert "has no tensor cores" in parse_target("vulkan:llvmpipe-sm_80").notes[0]
    for name in ("cuda:sm_60", "cuda:llvmpipe", "vulkan:voodoo", "vulkan:llvmpipe-sm_1"):
        with pytest.raises(fxkiln.UsageError, match="unknown"):
            parse_target(name)


@pytest.mark.parametrize(
    ("report", "target", "message"),
    [
        (
            MOBILE,
            "vulkan:nvidia",
            "lacks subgroupShuffle, minSubgroupSize>=32, maxComputeSharedMemorySize>=49152",
        ),
        (MOBILE.replace("Float16=yes", "Float16=no"), "vulkan:mobile", "Float16\n.*--target vulkan:portable"),
        (MOBILE.replace("Int64=yes", "Int64=no"), "vulkan:portable", "lacks shaderInt64"),
        ("driver: llvmpipe\ndriver_info: Mesa 22.3.6 (LLVM 15.0.6)", "vulkan:llvmpipe", "install Mesa 26"),
    ],
)
def test_a_device_that_falls_short_is_refused(monkeypatch, report, target, message):
    with pytest.raises(fxkiln.DeviceError, match=message):
        choose(monkeypatch, report, target)


def test_a_device_runs_the_target_that_it_picks(monkeypatch):
    assert choose(monkeypatch, MOBILE, "vulkan:mobile").target == "vulkan:mobile"


def test_the_driver_gives_a_fact_for_every_feature(vulkan):
    facts = next(device.facts for device in discovery.devices("vulkan") if device.target == vulkan)
    assert {feature.partition(">")[0] for feature in parse_target(vulkan).features} <= facts.keys()
    assert (facts["shaderInt64"], facts["maxComputeWorkGroupInvocations"]) == ("yes", "1024")
