"""The process that runs candidates, so that one that crashes or hangs ends only this. It has no compiler."""

import resource
from collections.abc import Sequence
from pathlib import Path

from .._base.trials import Subject
from .._compiler.worker import Tell, serve
from .._runtime import discovery
from .._runtime.device import Device
from .._runtime.opening import open_device
from .._runtime.program import Requirements
from . import module_trials
from .kernel_trials import KernelTrials, Trial, session_of


class _Jobs:
    _device: Device
    _trials: KernelTrials | None = None

    def open(self, tell: Tell, name: str, needs: Requirements, threads: int) -> None:
        self._device = open_device(discovery.choose(name, needs), threads)

    def load(self, tell: Tell, module: Path) -> None:
        session_of(module, self._device)

    def turn_to(self, tell: Tell, subject: Subject, default: Trial, weight_bytes: int) -> None:
        self._trials = None  # Frees its operands first.
        with self._device.current():
            self._trials = KernelTrials(self._device, subject, default, weight_bytes)

    def ask(self, tell: Tell, question: str, *trials: Trial) -> object:
        with self._device.current():
            return getattr(self._trials, question)(*trials)

    def race_modules(self, tell: Tell, paths: Sequence[Path], weights: Path, seconds: float) -> object:
        self._trials = None
        return module_trials.race(self._device, paths, weights, seconds)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jobs = _Jobs()
    serve(lambda name: getattr(jobs, name))
