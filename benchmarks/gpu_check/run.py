"""The bundle's command: checks every entry on this machine's device, then times them until the limit.

This process never opens a device, so that it can be forked for each job, which saves importing torch again.
"""

import argparse
import contextlib
import json
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fxkiln._base.errors import DeviceError, Error

from . import jobs, processes, routes, trials, tuning
from .processes import Job, Outcome
from .results import PHASES, Results, is_pending, line

FORMAT_VERSION = 1
PEERS = ("eager", "inductor", "onnxruntime")

_CORES_FOR_A_CHECK = 4
_SHARE_FOR_A_SMALL_ENTRY = 0.2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Checks fxkiln's modules against eager PyTorch, and times them."
    )
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpu-check.json"), help="where the JSON goes")
    add("--save-plans", type=Path, default=Path("gpu-check.plans.json"), help="where tuning's choices go")
    add("--tune-seconds", type=float, default=30, metavar="SECONDS", help="for each entry (%(default)s)")
    add("--device", help="such as cuda:1; by default, the best one")
    add("--only", default="", metavar="REGEX", help="the entries to run, by name")
    add("--phases", default=",".join(PHASES), help="in order, after the check (%(default)s)")
    add("--against", default=",".join(PEERS), metavar="PEERS", help="default: %(default)s")
    add("--resume", action="store_true", help="keep what the output holds, and run the rest")
    add("--limit", type=float, default=560, metavar="SECONDS", help="when to stop (%(default)s)")
    add(
        "--job-limit",
        type=float,
        default=150,
        metavar="SECONDS",
        help="a fifth for a small entry (%(default)s)",
    )
    add("--seconds", type=float, default=0.6, help="to time each contestant for (%(default)s)")
    return parser


def _chosen(parser: argparse.ArgumentParser, text: str, known: Sequence[str], what: str) -> list[str]:
    names = list(filter(None, text.split(",")))
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown {what} {unknown[0]!r}; use {', '.join(known)}")
    return names


def main(directory: str, argv: Sequence[str]) -> int:
    """0 if every entry was checked and nothing failed, 1 if not, and 2 or 3 if nothing could run."""
    parser = _parser()
    options = parser.parse_args(argv)
    options.against = _chosen(parser, options.against, PEERS, "peer")
    options.phases = dict.fromkeys(["check", *_chosen(parser, options.phases, PHASES, "phase")])
    index = json.loads(Path(directory, "index.json").read_text())
    if index["version"] != FORMAT_VERSION:
        parser.error(f"the bundle has format version {index['version']}, not {FORMAT_VERSION}")
    try:
        index["entries"] = [entry for entry in index["entries"] if re.search(options.only, entry["name"])]
    except re.error as error:
        parser.error(f"--only: {error}")
    if not index["entries"]:
        parser.error(f"no entry matches {options.only!r}")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinding ends the jobs.
    try:
        results = _Run(Path(directory), index, options).run()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    print("", *results.summary(), sep="\n")
    return 0 if results.ok else 1


class _Run:
    def __init__(self, directory: Path, index: dict[str, Any], options: argparse.Namespace) -> None:
        self._start = time.monotonic()
        self._directory, self._entries, self._options = directory, index["entries"], options
        self._method, self._device = self._find_device()
        heading = {key: index[key] for key in ("version", "bundle", "target")}
        heading |= {"device": self._device["description"], "machine": self._device}
        self._results = Results(options.output, heading, options.resume)

    def _find_device(self) -> tuple[str, Outcome]:
        """A driver that some import has started does not work in a fork, but does in a new process."""
        module = self._directory / f"{self._entries[0]['file']}.vmfb"
        work = partial(jobs.find_device, module, self._options.device)
        for method in ("fork", "spawn"):
            job = Job("device", work, self._options.job_limit)
            (found,) = (each.outcome for each in processes.finished([job], method))
            if "problem" not in found:
                return method, found
        error = DeviceError(found["problem"])
        error.exit_status = found.get("exit_status", error.exit_status)
        raise error

    def _is_due(self, phase: str, entry: dict[str, Any]) -> bool:
        applies = {
            "check": True,
            "time": entry["timed"],
            "inductor": entry["timed"] and "inductor" in self._options.against,
            "tune": entry["tunes"],
            "cores": entry["cpu_modules"],
        }
        return bool(applies[phase]) and is_pending(self._results.outcome(entry["name"], phase))

    def _jobs(self, phase: str, entries: Sequence[dict[str, Any]], at_once: int) -> Iterator[Job]:
        options, peers = self._options, self._options.against
        for entry in entries:
            checked = self._results.outcome(entry["name"], "check")
            if phase in ("time", "inductor") and not trials.can_be_timed(checked):
                if not is_pending(checked):
                    self._results.add(entry["name"], phase, {"skipped": {"timing": "its check failed"}})
                continue
            task = jobs.Task(self._directory, entry, self._device["name"], options.seconds)
            by_dlpack = routes.TORCH_CUDA in checked.get("passed", ())
            work = {
                "check": partial(jobs.check, task, self._device["cores"] // at_once),
                "time": partial(jobs.race, task, ["eager"] if "eager" in peers else [], by_dlpack),
                "inductor": partial(jobs.race, task, peers, by_dlpack),
                "tune": partial(
                    tuning.tune, task.stem, self._device, options.tune_seconds, options.save_plans
                ),
                "cores": partial(jobs.scale, task, peers),
            }
            limit = options.job_limit * (1 if entry["timed"] else _SHARE_FOR_A_SMALL_ENTRY)
            yield Job(entry["name"], work[phase], limit)

    def run(self) -> Results:
        results, deadline = self._results, self._start + self._options.limit
        due = {phase: [e for e in self._entries if self._is_due(phase, e)] for phase in self._options.phases}
        results.write()
        for phase, entries in due.items():
            # Checks may overlap. What is timed has the machine to itself.
            at_once = max(1, self._device["cores"] // _CORES_FOR_A_CHECK) if phase == "check" else 1
            work = self._jobs(phase, entries, at_once)
            over = processes.finished(work, self._method, at_once=at_once, deadline=deadline)
            with contextlib.closing(over):
                for job in over:
                    results.record["seconds"] = round(time.monotonic() - self._start, 1)
                    results.add(job.name, phase, job.outcome)
                    print(line(job.name, phase, job.outcome), flush=True)
        return results
