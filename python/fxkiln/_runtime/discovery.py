"""Finds the devices of this machine, and says whether one can run a module."""

import functools
import platform
import re
from dataclasses import dataclass, field
from typing import Any

from .._base import machine
from .._base.errors import DeviceError, UsageError
from .cuda import driver as cuda_driver
from .program import Requirements
from .vulkan import driver as vulkan_driver

KINDS = ("cpu", "cuda", "vulkan")

_ADVICE = {
    "cuda": "install NVIDIA's driver, or compile with --target cpu",
    "vulkan": "install a Vulkan 1.3 loader and driver (Mesa's lavapipe needs no GPU), "
    "or compile with --target cpu",
}
_VULKAN_PROFILES = {"0x10de": "nvidia", "0x1002": "amd", "0x13b5": "mobile", "0x5143": "mobile"}
_SUBGROUP_SHUFFLE = 0x10
# Mesa 22 silently ends a kernel's loops after 65,535 turns. This is the oldest seen to be right.
_OLDEST_LAVAPIPE = 26


@dataclass(frozen=True)
class DeviceInfo:
    kind: str
    index: int
    description: str
    # The target that fits this device best.
    target: str
    handle: int = field(default=0, repr=False)
    # What the driver reports, such as "subgroupSize": "32" or "shaderFloat16": "yes".
    facts: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


def iree_message(error: Exception) -> str:
    """IREE's status text without its source position and stack."""
    text = re.sub(r"\S+\.(c|h|cc):\d+: ", "", str(error))
    return re.split(r"; while (?:invoking|calling)|\n", text)[0].strip()


@functools.cache
def gpu_driver(kind: str) -> Any:
    return cuda_driver.hal_driver() if kind == "cuda" else vulkan_driver.hal_driver()


def devices(kind: str) -> list[DeviceInfo]:
    """The devices of one kind, best first. Raises DeviceError, with what to do, if there are none."""
    if kind == "cpu":
        return [DeviceInfo("cpu", 0, machine.cpu_name(), "cpu")]
    try:
        driver = gpu_driver(kind)
        found = [
            describe(kind, index, entry, driver.dump_device_info(entry["device_id"]))
            for index, entry in enumerate(driver.query_available_devices())
        ]
    except (RuntimeError, ValueError) as error:
        reason = iree_message(error).removeprefix("Error creating driver: ")
        raise DeviceError(f"no {kind} driver: {reason}\n  try: {_ADVICE[kind]}") from error
    if not found:
        raise DeviceError(f"the {kind} driver finds no device\n  try: {_ADVICE[kind]}")
    for device in found if kind == "vulkan" else ():
        device.facts.update(vulkan_driver.facts_by_name().get(device.facts.get("name", ""), {}))
    return sorted(found, key=_preference)


def _preference(device: DeviceInfo) -> tuple[Any, ...]:
    kind = device.facts.get("type", "")
    # Among software devices the newest goes first, because old lavapipe cuts long loops short.
    version = (
        [-int(part) for part in re.findall(r"\d+", device.facts.get("api", ""))] if kind == "cpu" else []
    )
    return kind == "cpu", "discrete" not in kind, version, device.index


def describe(kind: str, index: int, entry: dict[str, Any], report: str) -> DeviceInfo:
    facts = dict(re.findall(r"^(?:- )?([\w-]+): (.*)$", report, re.MULTILINE))
    facts.update(re.findall(r"\b([a-z]+[A-Z]\w*)=(\w+)", report))
    if subgroup := re.match(r"size=(\d+)", facts.get("subgroup", "")):
        facts["subgroupSize"] = subgroup[1]
    if operations := re.search(r"operations=(\w+)", facts.get("subgroup", "")):
        facts["subgroupShuffle"] = "yes" if int(operations[1], 16) & _SUBGROUP_SHUFFLE else "no"
    if kind == "cuda":
        arch = "sm_" + facts.get("gpu-compute-capability", "").replace(".", "")
    elif facts.get("driver") == "llvmpipe":
        arch = "llvmpipe"
    elif facts.get("shaderFloat16") == "no":
        arch = "portable"
    else:
        arch = _VULKAN_PROFILES.get(facts.get("vendor_id", ""), "portable")
    target = f"{kind}:{arch}" if arch.removeprefix("sm_") else kind
    return DeviceInfo(kind, index, entry["name"], target, entry["device_id"], facts)


def choose(name: str | None, needs: Requirements) -> DeviceInfo:
    """The device called `name` ("cpu", "cuda", "vulkan:1"), or the best one, if it can run the module."""
    name = "cpu" if name in ("local-task", "local-sync") else name  # As iree-run-module spells it.
    spelling = re.fullmatch(rf"({'|'.join(KINDS)})(?::(?://)?(\d+))?", str(name or needs.kind))
    if not spelling:
        raise UsageError(f"unknown device {name!r}; use cpu, cuda, vulkan, or a name from `fxkiln devices`")
    kind, index = spelling.groups()
    if kind != needs.kind:
        raise DeviceError(
            f"the module is for {needs.target}, not {kind}\n  try: compile with --target {kind}"
        )
    present = devices(kind)
    candidates = [device for device in present if index is None or device.index == int(index)]
    if not candidates:
        raise DeviceError(f"there is no {name}; the devices are {', '.join(d.name for d in present)}")
    for device in candidates:
        if not shortfall(device, needs) and not _is_old_lavapipe(device):
            return device
    device = candidates[0]
    if _is_old_lavapipe(device):
        raise DeviceError(
            f"{device.name} ({device.description}) is a lavapipe that may cut long loops short\n"
            f"  try: install Mesa {_OLDEST_LAVAPIPE} or later, such as conda-forge's mesa-lavapipe"
        )
    raise DeviceError(
        f"the module is for {needs.target}, and {device.name} ({device.description}) lacks "
        f"{', '.join(shortfall(device, needs))}\n  try: compile on this machine with --target {device.target}"
    )


def _is_old_lavapipe(device: DeviceInfo) -> bool:
    version = re.search(r"Mesa (\d+)", device.facts.get("driver_info", ""))
    return device.facts.get("driver") == "llvmpipe" and (not version or int(version[1]) < _OLDEST_LAVAPIPE)


def shortfall(device: DeviceInfo, needs: Requirements) -> list[str]:
    if device.kind == "cpu":
        same_family = needs.arch == platform.machine()
        return (
            machine.missing_features(needs.features) if same_family else [f"the {needs.arch} instruction set"]
        )
    if device.kind == "cuda":
        have, need = (re.search(r"sm_(\d+)", name) for name in (device.target, needs.target))
        if have and need and needs.target.endswith("a") and have[1] != need[1]:
            return [f"the instructions that only compute capability {int(need[1]) / 10} has"]
        too_old = have and need and int(have[1]) < int(need[1])
        return [f"compute capability {int(need[1]) / 10}"] if need and too_old else []
    return [feature for feature in needs.features if _lacks(device.facts, feature)]


def _lacks(facts: dict[str, str], feature: str) -> bool:
    """A feature is a name, `name=value` or `name>=number`."""
    name, _, value = feature.partition("=")
    if (actual := facts.get(name.removesuffix(">"))) is None:
        return False
    return int(actual) < int(value) if name.endswith(">") else actual != (value or "yes")
