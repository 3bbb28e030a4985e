"""Tunes each workload on this machine's CPU, and then times it afresh beside its default plans."""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import suite
import torch
import training
import workloads

import fxkiln
from fxkiln._base import machine
from fxkiln._diagnose.bench.timing import Contestant, interleave
from fxkiln._runtime import trees

MODELS = suite.MODELS | suite.OTHER_MODELS | suite.GROUPED_MODELS


def _compiler(name: str, threads: int) -> Callable[..., tuple[Any, Contestant]]:
    """A function from options of `compile` to the report, and a call."""
    if name in training.WORKLOADS:
        work = training.workload(name)

        def step(**options: Any) -> tuple[Any, Contestant]:
            model = copy.deepcopy(work.model)
            optimizer = work.optimizer(model.parameters())
            made = fxkiln.compile_step(model, work.loss_fn, optimizer, work.batch, threads=threads, **options)
            return made.report, Contestant(lambda: made(*work.batch))

        return step
    workload, _ = workloads._workload(name if name in MODELS else Path(name).name, Path(name).parent)

    def module(**options: Any) -> tuple[Any, Contestant]:
        made = fxkiln.compile(workload.graph, weights=workload.weights or None, threads=threads, **options)
        arguments = trees.arguments(made.signature, workload.inputs)
        return made.report, Contestant(lambda: made(*arguments))

    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="NAME",
        help="models, training steps or dumps' paths (default: the models)",
    )
    add("--budget", type=float, default=45, help="seconds of tuning for each (default: %(default)s)")
    add("--seconds", type=float, default=4, help="to time each module for (default: %(default)s)")
    add("--threads", type=int, default=machine.core_count())
    options = parser.parse_args()
    print(f"{machine.cpu_name()}, {options.threads} threads\n")
    print(
        "| Workload | Default, ms | Tuned, ms | Gain | Plans tried | Kept | Tuning, s |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for name in options.names or suite.MODELS:
        torch.manual_seed(0)
        compile_with = _compiler(name, options.threads)
        start = time.perf_counter()
        _, default = compile_with(cache=False)
        middle = time.perf_counter()
        report, tuned = compile_with(cache=False, tune=options.budget)
        added = time.perf_counter() - middle - (middle - start)
        found = report.tuning
        # With no plan kept the module is the very same, and a second timing would show only noise.
        timings = interleave(
            {"default": default} | ({"tuned": tuned} if found.plans else {}), options.seconds
        )
        before, after = (
            1e3 * timings.get(n, timings["default"]).median_seconds for n in ("default", "tuned")
        )
        cells = f"{before:.2f} | {after:.2f} | {before / after:.3f} | {found.tried} | {len(found.plans)}"
        print(f"| {name} | {cells} | {added:.0f} |", flush=True)
        for each in found.rejected:
            print(f"  rejected {each.plan}: {each.reason}")


if __name__ == "__main__":
    main()
