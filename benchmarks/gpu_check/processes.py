"""Runs each job in a process of its own, under a time limit.

A hang, a crash or a CUDA error, after which a context stays broken, then costs only that job.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

Outcome = dict[str, Any]

NOT_REACHED = "not reached within the time limit"
# A process that is stuck inside a driver may outlive a kill.
_SECONDS_TO_DIE = 5


@dataclass
class Job:
    """`work` yields additions to `outcome`, so that what it found before a crash is kept.

    Under "doing" it may say what it turns to, which a failure then names.
    """

    name: str
    work: Callable[[], Iterator[Outcome]]
    seconds: float
    outcome: Outcome = field(default_factory=dict)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _serve(work: Callable[[], Iterator[Outcome]], pipe: Connection) -> None:
    os.setpgid(0, 0)  # Inductor starts compilers, which must end with the job.
    try:
        for addition in work():
            pipe.send(addition)
    except Exception as error:
        pipe.send({"problem": first_line(error)})
    sys.stdout.flush()
    pipe.send(None)
    # A failed device may hang or crash while it is closed.
    os._exit(0)


class _Running:
    def __init__(self, job: Job, method: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self.job, self.start = job, time.monotonic()
        self.end = self.start + job.seconds
        self.pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_serve, args=(job.work, theirs))
        self._process.start()
        theirs.close()
        self._doing = ""

    def advance(self, deadline: float) -> bool:
        """Takes what the job has sent, and says whether it is over."""
        is_alive = self._process.is_alive()
        try:
            while self.pipe.poll():
                if (addition := self.pipe.recv()) is None:
                    return True
                self._doing = addition.pop("doing", self._doing)
                self.job.outcome.update(addition)
                if "problem" in addition:
                    self._fail(addition["problem"])
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_DIE)
            is_alive = False
        if not is_alive:
            status = self._process.exitcode or 0
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            self._fail(f"the process ended {how}")
        elif time.monotonic() >= self.end:
            self._fail(f"it did not end within {self.job.seconds:g} s")
        elif time.monotonic() >= deadline:
            self.job.outcome["problem"] = NOT_REACHED
        else:
            return False
        return True

    def _fail(self, problem: str) -> None:
        self.job.outcome["problem"] = f"{self._doing}: {problem}" if self._doing else problem

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(_SECONDS_TO_DIE)
        self.pipe.close()
        self.job.outcome["seconds"] = round(time.monotonic() - self.start, 1)


def finished(
    jobs: Iterable[Job], method: str, *, at_once: int = 1, deadline: float = math.inf
) -> Generator[Job, None, None]:
    """Starts jobs in order until `deadline`, and yields each as it ends. `method` is multiprocessing's."""
    waiting = deque(jobs)
    running: list[_Running] = []
    try:
        while True:
            while waiting and len(running) < at_once and time.monotonic() < deadline:
                running.append(_Running(waiting.popleft(), method))
            if not running:
                return
            # Not for ever: a job's own children may keep its pipe open after it has died.
            wait([each.pipe for each in running], timeout=0.2)
            for over in [each for each in running if each.advance(deadline)]:
                running.remove(over)
                over.stop()
                yield over.job
    finally:
        for each in running:
            each.stop()
