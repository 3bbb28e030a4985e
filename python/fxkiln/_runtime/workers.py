"""Starts IREE's CPU worker threads, keeps them on the cores that the process may use, and waits for them."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import Any

from .._base import machine
from .native import rt

_STACK_BYTES = 8 << 20
_SCRATCH_BYTES = 2 << 20
_START_SECONDS = 2.0
_POLL_SECONDS = 0.0002
_THREADS = Path("/proc/self/task")


def threaded_device(count: int) -> Any:
    # IREE 3.14's own choice ignores the process's affinity and quota, and keeps to one NUMA node.
    # Workers do not spin between calls: with one on every core, that starves the caller.
    rt.parse_flags(
        f"--task_topology_group_count={count}",
        f"--task_worker_stack_size={_STACK_BYTES}",
        f"--task_worker_local_memory={_SCRATCH_BYTES}",
    )
    before = set(_THREADS.glob("*"))
    try:
        device = rt.create_hal_driver("local-task").create_default_device()
    finally:
        rt.parse_flags("--task_topology_group_count=0")
    if before:
        for thread, cpus in zip(_started_workers(before, count), _placement(count), strict=False):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cpus)
    return device


def invoke_and_wait(context: Any, function: Any, arguments: Any, results: Any) -> None:
    """Calls a function whose work is done by the workers.

    The worker that finishes wakes the caller, which spins until that worker has set a flag. A caller that
    took the worker's core on waking would spin for milliseconds, until the scheduler's next tick. Linux does
    not let a batch thread do that, so the caller is one for the length of the call.
    """
    is_ordinary = sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER
    try:
        if is_ordinary:
            _set_policy(os.SCHED_BATCH)
        context.invoke(function, arguments, results)
    finally:
        if is_ordinary:
            _set_policy(os.SCHED_OTHER)


def _set_policy(policy: int) -> None:
    with contextlib.suppress(OSError):  # A sandbox may refuse.
        os.sched_setscheduler(0, policy, os.sched_param(0))


def _placement(count: int) -> list[set[int]]:
    """A core each, if they use all cores: after a pause, Linux is slow to move two workers apart."""
    cores = machine.allowed_cores()
    if count == len(cores) and os.environ.get("FXKILN_PIN_THREADS") != "0":
        return cores
    return [set().union(*cores)] * count


def _started_workers(others: set[Path], count: int) -> list[int]:
    """Waits until the new workers first sleep, because each allows itself every CPU as it starts."""
    deadline = time.monotonic() + _START_SECONDS
    while True:
        asleep = []
        for thread in set(_THREADS.glob("*")) - others:
            with contextlib.suppress(OSError):
                name, _, rest = (thread / "stat").read_bytes().rpartition(b") ")
                if b"(iree-worker" in name and rest.startswith(b"S"):
                    asleep.append(int(thread.name))
        if len(asleep) >= count or time.monotonic() > deadline:
            return sorted(asleep)
        time.sleep(_POLL_SECONDS)
