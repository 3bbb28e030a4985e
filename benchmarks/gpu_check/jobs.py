"""The work that is done on an entry. Each function runs in a process of its own, and yields what it finds."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxkiln._base import machine
from fxkiln._base.errors import DeviceError, Error
from fxkiln._diagnose.bench.timing import Contestant, interleave
from fxkiln._runtime import discovery
from fxkiln._runtime.program import CompiledProgram

from . import routes
from .modules import ModuleEntry
from .processes import Outcome, first_line
from .steps import StepEntry
from .trials import SLOW_SECONDS, mismatch

# Inductor records a CUDA graph on its second call, and may do so again for the backward pass.
_WARMING_CALLS = 3
_CORE_COUNTS = (1, 2, 4)


@dataclass(frozen=True)
class Task:
    """`described` is the entry as the bundle's index has it. `seconds` is the time for each contestant."""

    directory: Path
    described: Mapping[str, Any]
    device: str
    seconds: float

    @property
    def stem(self) -> Path:
        return self.directory / str(self.described["file"])

    def load(self) -> ModuleEntry | StepEntry:
        if self.described["is_step"]:
            return StepEntry(self.stem, self.device, self.described["name"])
        return ModuleEntry(self.stem, self.device)


def find_device(module: Path, name: str | None) -> Iterator[Outcome]:
    try:
        device = discovery.choose(name, CompiledProgram.read(module).manifest.requirements)
    except Error as error:
        yield {"problem": str(error), "exit_status": error.exit_status}
        return
    yield {
        "name": device.name,
        "description": device.description,
        "torch": torch.__version__,
        "torch_lacks_it": routes.why_torch_lacks(device.name),
        "python": platform.python_version(),
        "cpu": machine.cpu_name(),
        "cores": machine.core_count(),
    }


def check(task: Task, threads: int) -> Iterator[Outcome]:
    torch.set_num_threads(threads)
    yield {"doing": "loading"}
    yield from task.load().check(task.described["timed"])


def _milliseconds(contestants: Mapping[str, Contestant], seconds: float) -> Outcome:
    """Where one call already takes long, as on a software device, it is the only one."""
    once = {name: contestant.time_once() for name, contestant in contestants.items()}
    quick = {name: each for name, each in contestants.items() if once[name] <= max(seconds, SLOW_SECONDS)}
    timings = interleave(quick, seconds)
    return {
        "milliseconds": {n: 1e3 * (timings[n].median_seconds if n in quick else once[n]) for n in once},
        "calls": {name: timings[name].calls if name in quick else 1 for name in once},
    }


def _settings(peers: Sequence[str], device: str) -> dict[str, Callable[[Any], Any]]:
    settings: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model} if "eager" in peers else {}
    if "inductor" in peers and device != "cpu":
        settings["inductor with CUDA graphs"] = lambda model: torch.compile(
            model, dynamic=False, mode="reduce-overhead"
        )
    if "inductor" in peers:
        settings["inductor"] = lambda model: torch.compile(model, dynamic=False)
    return settings


def _waited_for(call: Callable[[], Any], place: str) -> Contestant:
    def waited() -> None:
        call()
        if place != "cpu":
            torch.cuda.synchronize(place)

    for _ in range(_WARMING_CALLS):
        waited()
    return Contestant(waited)


def race(task: Task, peers: Sequence[str], by_dlpack: bool) -> Iterator[Outcome]:
    """Times the entry in turns with torch's ways to run it. Tensors stay on the device, and calls wait."""
    settings, place = _settings(peers, task.device), routes.torch_device(task.device)
    if reason := routes.why_torch_lacks(task.device):
        yield {"absent": dict.fromkeys(settings, reason)}
        settings = {}
        if "inductor" in peers:
            return  # The race with eager has timed fxkiln alone already.
    if "inductor" in settings:
        from torch._inductor import config

        config.freezing = True
    torch.backends.cudnn.allow_tf32 = False  # f32 is true f32 on both sides.
    torch.backends.cudnn.benchmark = True
    yield {"doing": "loading"}
    entry = task.load()
    contestants, faults = {"fxkiln": entry.contestant(by_dlpack)}, {}
    for name, prepare in settings.items():
        yield {"doing": f"setting up {name}"}
        try:
            call, comparisons = entry.peer(place, prepare)
            contestants[name] = _waited_for(call, place)
            fault = mismatch(comparisons)
        except Exception as error:  # Whatever stops a peer is a finding, not the end of the job.
            fault = first_line(error)
        if fault:
            faults[name] = fault
            yield {"failed_peers": faults}
    yield {"doing": "timing", "by_dlpack": by_dlpack}
    yield _milliseconds(contestants, task.seconds)


def _best_cpu_module(task: Task) -> Path:
    """The bundle lists them from the most demanding down."""
    for name in task.described["cpu_modules"]:
        needs = CompiledProgram.read(task.directory / name).manifest.requirements
        if not discovery.shortfall(discovery.devices("cpu")[0], needs):
            return task.directory / str(name)
    raise DeviceError("this processor runs none of the bundle's CPU modules")


def scale(task: Task, peers: Sequence[str]) -> Iterator[Outcome]:
    """Times the entry on the CPU, confined with ONNX Runtime to 1, 2, 4 and all cores."""
    path, cores, most = _best_cpu_module(task), machine.allowed_cores(), machine.core_count()
    by_cores, rivals = {}, None
    torch.set_num_threads(1)  # For the reference, whose threads would otherwise crowd the chosen cores.
    for count in [*(count for count in _CORE_COUNTS if count < most), most]:
        yield {"doing": f"on {count} of the cores"}
        os.sched_setaffinity(0, set().union(*cores[:count]))  # New threads inherit it.
        entry = ModuleEntry(task.stem, "cpu", path, threads=count)
        if problem := mismatch(entry.first_call()):
            yield {"problem": problem}
            return
        contestants = {"fxkiln": entry.contestant()}
        if "onnxruntime" in peers:
            try:
                from fxkiln._diagnose.bench.peers import Peers, quietly

                rivals = rivals or Peers(entry.subject(), count, task.directory)
                rivals.threads = count
                with quietly():
                    contestants["onnxruntime"] = rival = rivals.builders("onnxruntime")[""]()
                if fault := mismatch(entry.peer_compared(rival.call())):
                    yield {"failed_peers": {"onnxruntime": fault}}
            except Exception as error:
                kind = "absent" if isinstance(error, ImportError) else "failed_peers"
                yield {kind: {"onnxruntime": first_line(error)}}
                peers = ()
        by_cores[str(count)] = _milliseconds(contestants, task.seconds)
        yield {"target": entry.module.report.target, "by_cores": by_cores}
