"""Times large single operations beside eager PyTorch on the same threads, at two sizes.

Each is checked against eager first. The status is 1 if any is wrong, refused, or over the limit.
"""

import argparse
import copy
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from large_operations import OPERATIONS

import fxkiln
from fxkiln._base import machine
from fxkiln._decompose.complex_numbers import as_pairs
from fxkiln._diagnose.compare import SINGLE_F32_OP_TOLERANCE, compare
from fxkiln._graph.trees import flatten

_LIMIT = 2.0
_ROUNDS, _SECONDS_A_ROUND = 2, 0.08
# Idle thread pools spin for a while.
_PAUSE_SECONDS = 0.03


def _least_seconds(calls: Sequence[Callable[[], Any]], clock: Callable[[], float]) -> list[float]:
    """The contestants take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for call, own in zip(calls, times, strict=True):
            time.sleep(_PAUSE_SECONDS)
            end = clock() + _SECONDS_A_ROUND
            while (start := clock()) < end:
                call()
                own.append(clock() - start)
    return [min(own) for own in times]


def _measure(name: str, scale: int, threads: int | None) -> tuple[str, bool]:
    """A row of the table, and whether it passes."""
    torch.manual_seed(0)
    function, *arguments = OPERATIONS[name](scale)
    try:
        module = fxkiln.compile(function, tuple(arguments), threads=threads)
    except fxkiln.Error as error:
        return f"refused: {str(error)[:200]!r}", False
    own = copy.deepcopy(arguments)
    got, want = flatten((module(*own), own))[0], flatten((function(*arguments), arguments))[0]
    for mine, theirs in zip(got, want, strict=True):
        if not (comparison := compare(name, as_pairs(mine), as_pairs(theirs), SINGLE_F32_OP_TOLERANCE)).ok:
            return f"wrong: {comparison}", False
    del got, want, own
    # One thread's CPU time holds on a busy machine too.
    clock = time.process_time if threads == 1 else time.perf_counter
    ours, eager = _least_seconds([lambda: module(*arguments), lambda: function(*arguments)], clock)
    workspace = module.report.workspace_bytes / 2**20
    row = f"{ours * 1e3:10.2f} {eager * 1e3:10.2f} {ours / eager:6.2f} {workspace:14.1f}"
    return row, ours <= _LIMIT * eager


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression, for part of a name")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="default: 1 10")
    parser.add_argument(
        "--threads", type=int, help="default: each side's own choice, of up to one for each core"
    )
    options = parser.parse_args()
    if not (names := [name for name in OPERATIONS if re.search(options.pattern, name)]):
        parser.error(f"no operation matches; there are {', '.join(OPERATIONS)}")
    torch.set_num_threads(options.threads or machine.core_count())
    torch.set_grad_enabled(False)
    print(f"{'':28} {'fxkiln ms':>10} {'eager ms':>10} {'ratio':>6} {'workspace MiB':>14}")
    failed = []
    for name in names:
        for scale in options.scales:
            row, passes = _measure(name, scale, options.threads)
            print(f"{f'{name} x{scale}':28} {row}", flush=True)
            failed += [] if passes else [f"{name} x{scale}"]
    print(f"Of {len(names)}, wrong, refused or over {_LIMIT:g} times eager: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
