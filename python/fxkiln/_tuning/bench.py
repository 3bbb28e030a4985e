"""The caller's side of the process that runs candidates. After a failure, it starts another."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._base.errors import DeviceError, Error
from .._base.trials import Subject
from .._compiler import pool
from .._runtime.program import Requirements
from .kernel_trials import Trial

# For what is known to work, but may be slow: starting, a driver's own compiler, a software device.
_PATIENCE_SECONDS = 300.0
# A candidate has hung once it has taken this long, and this many times as long as the default did.
HANG_SECONDS, _HANG_FACTOR = 15.0, 100


class Failure(Exception):
    """The argument says how a trial crashed, hung or was refused."""


class Bench:
    def __init__(self, device: str, needs: Requirements, threads: int, weight_bytes: int) -> None:
        self._opening, self._weight_bytes = (device, needs, threads), weight_bytes
        self._process: pool.Worker | None = None
        self._subject: Subject | None = None
        self._default_seconds = 0.0

    def close(self) -> None:
        if self._process is not None:
            self._process.stop()
        self._process = self._subject = None

    def _request(self, job: str, *arguments: Any, limit: float = _PATIENCE_SECONDS) -> Any:
        if self._process is None:
            self._process = pool.Worker("fxkiln._tuning.timer", "it")
            try:
                self._request("open", *self._opening)
            except Failure as failure:
                raise DeviceError(f"cannot start tuning on {self._opening[0]}: {failure}") from None
        try:
            outcome, value, *_ = self._process.ask(job, arguments, lambda step: None, limit)
        except pool.WorkerFailure as failure:
            outcome, value = "failed", failure
        if outcome == "done":
            return value
        self.close()  # After most errors a GPU's context stays broken.
        if job == "open" and isinstance(value, Error):
            raise value
        raise Failure(str(value).strip().partition("\n")[0])

    def load(self, module: Path) -> None:
        self._request("load", module)

    def _turn_to(self, subject: Subject, default: Trial) -> None:
        if subject is not self._subject:
            self._request("turn_to", subject, default, self._weight_bytes)
            self._subject, self._default_seconds = subject, 0.0

    def seconds(self, subject: Subject, default: Trial) -> float:
        self._turn_to(subject, default)
        return float(self._request("ask", "seconds", default))

    def prepare(self, subject: Subject, default: Trial) -> None:
        """Makes the results that candidates must agree with."""
        self._turn_to(subject, default)
        if not self._default_seconds:
            start = time.monotonic()
            if not self._request("ask", "can_be_checked"):
                raise Failure("random inputs give it no finite results, so a fault would not show")
            self._default_seconds = time.monotonic() - start

    def race(self, champion: Trial, challenger: Trial) -> tuple[float, bool]:
        """As `KernelTrials.race`, for the subject that was last prepared. A wrong challenger fails."""
        limit = max(HANG_SECONDS, _HANG_FACTOR * self._default_seconds)
        for trial in (champion, challenger):
            self.load(trial.module)
        if fault := self._request("ask", "fault", challenger, limit=limit):
            self.close()  # It may have written anywhere.
            raise Failure(fault)
        ratio, wins = self._request("ask", "race", champion, challenger, limit=10 * limit)
        # A race between its threads may show only now and then.
        if wins and (fault := self._request("ask", "fault", challenger, limit=limit)):
            self.close()
            raise Failure(fault)
        return ratio, wins

    def race_modules(self, paths: Sequence[Path], weights: Path, seconds: float) -> tuple[float | None, str]:
        speedup, objection = self._request(
            "race_modules", paths, weights, seconds, limit=2 * _PATIENCE_SECONDS
        )
        return speedup, objection
