"""Starts, reuses and stops worker processes."""

import atexit
import contextlib
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._base.errors import CompileError

# A worker that has grown past this is not kept, so that a large compile gives its memory back.
_RETIRE_BYTES = 400 << 20
_GRACE_SECONDS = 1.0

_workers: set["Worker"] = set()
_idle: list["Worker"] = []
_peak_bytes = 0


class WorkerFailure(Exception):
    """A job raised something other than an fxkiln error, or its process died. `step` says when."""

    def __init__(self, message: str, step: str) -> None:
        super().__init__(message)
        self.step = step


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    reason = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){reason}"


class Worker:
    """Runs `module`, which serves jobs as `worker` does. Messages call it `name`."""

    def __init__(self, module: str = "fxkiln._compiler.worker", name: str = "the compiler") -> None:
        self._name = name
        package_root = str(Path(__file__).parents[2])
        search_path = [
            os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        if not package_root.endswith("-packages"):
            search_path.insert(0, package_root)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(search_path),
            # Makes the order of sets, and so the output, the same on every run.
            "PYTHONHASHSEED": "0",
            "OPENBLAS_NUM_THREADS": "1",
        }
        try:
            self.log = tempfile.TemporaryFile()  # noqa: SIM115
            # In a session of its own, the worker hears of Ctrl-C only through `stop`.
            self.process: Any = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise CompileError(f"cannot start the compiler's process: {error}") from error
        assert self.process.stdout is not None
        self._replies = open(self.process.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115
        _workers.add(self)

    def ask(
        self, job: str, arguments: tuple[Any, ...], on_step: Callable[[str], None], limit: float | None = None
    ) -> tuple[str, Any, int, str]:
        """With a `limit` in seconds, the job must tell of no steps."""
        step = ""
        try:
            request = memoryview(pickle.dumps((job, _directory(), arguments)))
            while request:
                request = request[self.process.stdin.write(request) :]
            if limit is not None and not multiprocessing.connection.wait([self._replies.fileno()], limit):
                raise WorkerFailure(f"{self._name} did not end within {limit:.0f} s", step)
            while True:
                outcome, value, peak = pickle.load(self._replies)
                if outcome != "step":
                    return outcome, value, peak, step
                step = value
                on_step(step)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            self.log.seek(0)
            output = self.log.read().decode(errors="replace").strip()[-4000:]
            raise WorkerFailure(f"{self._name} {describe_exit(status)}\n{output}".strip(), step) from None

    def stop(self) -> None:
        _workers.discard(self)
        self.close_files()
        try:
            self.process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            if self.process.returncode != 0:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()

    def close_files(self) -> None:
        for file in (self.process.stdin, self.process.stdout, self.log):
            file.close()


def _directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        return os.sep


def _take() -> Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return Worker()
        if worker.process.poll() is None:
            return worker
        worker.stop()


def run(job: str, *arguments: Any, on_step: Callable[[str], None] = lambda step: None) -> Any:
    """Runs a function of `worker` in a worker process. Raises its fxkiln error, or WorkerFailure."""
    global _peak_bytes
    worker = _take()
    keep = False
    try:
        outcome, value, peak, step = worker.ask(job, arguments, on_step)
        _peak_bytes = max(_peak_bytes, peak)
        keep = outcome != "failed" and peak < _RETIRE_BYTES and not _idle
    finally:
        if keep:
            _idle.append(worker)
        else:
            worker.stop()
    if outcome == "failed" or isinstance(value, CompileError):
        raise WorkerFailure(str(value).strip(), step)
    if outcome == "refused":
        raise value
    return value


def peak_bytes() -> int:
    """The most memory that one compiler process has held so far."""
    return _peak_bytes


@atexit.register
def stop_workers() -> None:
    _idle.clear()
    for worker in list(_workers):
        worker.stop()


def _disown_workers() -> None:
    """A forked child that held the pipes would keep its parent's workers alive."""
    for worker in _workers:
        worker.close_files()
        worker.process.returncode = 0
    _workers.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_disown_workers)
