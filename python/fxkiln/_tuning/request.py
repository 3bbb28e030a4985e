"""The options `tune`, `plans` and `save_plans`, and the target that they lead to."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

from .._base import machine
from .._base.errors import DeviceError, UsageError
from .._base.tuning import Tuning, read_plans
from .._runtime import discovery
from .._runtime.program import Manifest
from .._runtime.vulkan import matrices
from ..pipelines import Target, parse_target
from ..pipelines.gpu import without_matrices

OPTIONS = ("tune", "plans", "save_plans")
DEFAULT_SECONDS = 60.0
# A bare `cuda` takes the second's own kernels only where they have proved right on the device.
_UNPROVEN = {"cuda:sm_90": "cuda:sm_90a"}


@dataclasses.dataclass
class Request:
    """A command that compiles several times passes one as `tune`, and is tuned only the first time."""

    seconds: float
    device: str | None = None
    threads: int | None = None
    found: Tuning | None = None


def check(tune: Any = False, plans: Any = None, save_plans: Any = None) -> None:
    is_time = type(tune) in (int, float) and 0 < tune < math.inf
    if not (is_time or tune is None or isinstance(tune, bool | Request)):
        raise UsageError(f"tune must be True, False or a positive number of seconds, got {tune!r}")
    if not (plans is None or isinstance(plans, str | os.PathLike | Tuning)):
        raise UsageError(f"plans must be a path, or a report's tuning, got {type(plans).__name__}")
    if not (save_plans is None or isinstance(save_plans, str | os.PathLike)):
        raise UsageError(f"save_plans must be a path, got {type(save_plans).__name__}")
    if tune and plans is not None:
        raise UsageError("tune and plans exclude each other: tuning starts from the default plans")
    if save_plans is not None and not tune:
        raise UsageError("there are plans to save only after tuning: add tune=True, or --tune")
    if isinstance(plans, str | os.PathLike):
        read_plans(Path(plans))


def request_for(tune: Any, device: str | None, threads: int | None) -> Request:
    return (
        tune
        if isinstance(tune, Request)
        else Request(DEFAULT_SECONDS if tune is True else tune, device, threads)
    )


def widened(target: Target) -> Target:
    """One whose kernels that no device has passed yet are candidates, but never defaults."""
    if target.name not in _UNPROVEN:
        return target
    return dataclasses.replace(parse_target(_UNPROVEN[target.name]), defaults_from=target.name)


def runnable(target: Target, manifest: Manifest, device: str | None, is_bare: bool) -> Target:
    """A device without a profile's cooperative matrices runs other kernels, so those are the ones to tune."""
    present = discovery.choose(device, manifest.requirements)
    if not (lacking := manifest.optional_features.difference(matrices.features(present.facts))):
        return target
    if is_bare:
        return without_matrices(target)
    raise DeviceError(
        f"{present.name} lacks {', '.join(sorted(lacking))}, so it cannot time the kernels of {target.name}\n"
        f"  try: tune for {without_matrices(target).name}"
    )


def cautious(target: Target) -> Target:
    """For plans that a bare target may be given: its unproven kernels must win against proven ones."""
    proven = next((old for old, new in _UNPROVEN.items() if new == target.name), "")
    return dataclasses.replace(target, defaults_from=proven)


def following(plans: Any, target: Target, is_bare: bool, is_present: bool) -> tuple[Target, Tuning]:
    """A bare target takes that of the plans, unless a device is present that they are not for."""
    tuning = plans if isinstance(plans, Tuning) else read_plans(Path(plans))
    source = "the given plans are" if plans is tuning else f"the plans in {plans} are"
    relatives = (tuning.defaults_from, tuning.target.removesuffix("-plain")) if is_bare else ()
    fits = target.name in (tuning.target, *relatives)
    if not fits and not (is_bare and not is_present and tuning.target.startswith(f"{target.kind}:")):
        raise UsageError(
            f"{source} for {tuning.target}, not {target.name}\n"
            f"  try: compile with --target {tuning.target}, or tune for {target.name}"
        )
    if tuning.defaults_from and _UNPROVEN.get(tuning.defaults_from) != tuning.target:
        raise UsageError(f"{source} damaged: {tuning.target} cannot take {tuning.defaults_from}'s defaults")
    own = with_plans(tuning)
    if own.name == "cpu" and not tuning.device.startswith(machine.cpu_name()):
        note = f"the plans were tuned on another processor ({tuning.device}), and may be slower on this one"
        own = dataclasses.replace(own, notes=(*own.notes, note))
    return own, tuning


def with_plans(tuning: Tuning) -> Target:
    target = parse_target(tuning.target)
    return dataclasses.replace(target, plans=tuning.plans, defaults_from=tuning.defaults_from)
