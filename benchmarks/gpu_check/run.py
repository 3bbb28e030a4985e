"""The bundle's command: checks every entry on this machine's device, then times them until the limit.

The work runs in a child process, which is replaced when it fails: after a fault, a CUDA context is lost.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxkiln._base.errors import Error
from fxkiln._runtime import discovery
from fxkiln._runtime.program import Program

FORMAT_VERSION = 1

Job = tuple[str, int]  # "check" or "time", and an entry's number.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Checks fxkiln's modules against eager PyTorch, and times them."
    )
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("gpu-check.json"), help="where the JSON goes"
    )
    parser.add_argument("--device", help="such as cuda:1; by default, the best one")
    parser.add_argument("--only", default="", metavar="REGEX", help="the entries to run, by name")
    parser.add_argument(
        "--limit", type=float, default=580, metavar="SECONDS", help="when to stop (%(default)s)"
    )
    parser.add_argument("--against", default="eager,inductor", metavar="PEERS", help="default: %(default)s")
    return parser


def main(directory: str, argv: Sequence[str]) -> int:
    """0 if every entry was checked and matched, 1 if not, and 2 or 3 if nothing could run."""
    parser, start = _parser(), time.monotonic()
    options = parser.parse_args(argv)
    index = json.loads(Path(directory, "index.json").read_text())
    entries = {
        n: dict(entry) for n, entry in enumerate(index["entries"]) if re.search(options.only, entry["name"])
    }
    if index["version"] != FORMAT_VERSION:
        parser.error(f"the bundle has format version {index['version']}, not {FORMAT_VERSION}")
    if not entries:
        parser.error(f"no entry matches {options.only!r}")
    if unknown := set(options.against.split(",")) - {"eager", "inductor", ""}:
        parser.error(f"unknown peer {unknown.pop()!r}; use eager, inductor or both")
    try:
        needs = Program.read(Path(directory, f"{min(entries)}.vmfb")).manifest.requirements
        device = discovery.choose(options.device, needs)
        options.output.write_text("")
    except (Error, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_status", 2)

    settings = {
        "directory": directory,
        "device": device.name,
        "peers": options.against.split(","),
        "entries": entries,
    }
    deadline = start + options.limit
    _run_all([("check", number) for number in entries], settings, deadline)
    passed = [number for number, entry in entries.items() if entry["check"].get("ok")]
    _run_all([("time", number) for number in passed if entries[number]["timed"]], settings, deadline)
    result = {
        "version": FORMAT_VERSION,
        "target": index["target"],
        "device": device.description,
        "ok": len(passed) == len(entries),
        "seconds": round(time.monotonic() - start, 1),
        "entries": list(entries.values()),
    }
    options.output.write_text(json.dumps(result, indent=1) + "\n")
    print(
        f"{len(passed)} of {len(entries)} entries match eager on {device.description}; see {options.output}"
    )
    return 0 if result["ok"] else 1


def _run_all(jobs: list[Job], settings: dict[str, Any], deadline: float) -> None:
    """Records an outcome for each job in its entry."""
    entries, outcomes = settings["entries"], Path(settings["directory"], "outcomes")
    search_path = [settings["directory"], *filter(None, [os.environ.get("PYTHONPATH")])]
    while jobs:
        outcomes.write_text("")
        status = None
        if (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = subprocess.run(
                    [sys.executable, "-P", "-m", "gpu_check.jobs", outcomes],
                    input=json.dumps(settings | {"jobs": jobs}).encode(),
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
                    timeout=left,
                ).returncode
        done = [json.loads(line) for line in outcomes.read_text().split("\n")[:-1]]
        if status is None:
            done += [{"problem": "not reached within the time limit"}] * len(jobs)
        elif status:
            done.append({"problem": f"the process ended with status {status}"})
        for (kind, number), outcome in zip(jobs, done, strict=False):
            entries[number][kind] = outcome
        jobs = jobs[len(done) :]
