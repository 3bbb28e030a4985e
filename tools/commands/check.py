"""Compile a graph, run it, and compare its results and updates with eager PyTorch's."""

import argparse
import dataclasses
from typing import Any

import numpy as np

from ..._checking.compare import Comparison
from ..._checking.eager import EagerCheck, is_random
from ..._errors import UsageError
from ..._runtime import dtypes
from ..._runtime.tensors import as_array, is_torch
from .. import sources, terminal, values

_LISTED = 12


def configure(parser: argparse.ArgumentParser) -> None:
    sources.add_source(parser)
    sources.add_target(parser)
    values.add_inputs(parser)
    values.add_device(parser)
    parser.add_argument(
        "--calls", type=int, default=1, metavar="N", help="calls in a row, on different values"
    )
    parser.add_argument(
        "--tolerance", type=float, metavar="X", help="overrides the default for the graph's dtype"
    )
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")


def main(arguments: argparse.Namespace) -> int:
    if arguments.calls < 1:
        raise UsageError(f"--calls must be at least 1, got {arguments.calls}")
    if arguments.tolerance is not None and not arguments.tolerance >= 0:
        raise UsageError(f"--tolerance must not be negative, got {arguments.tolerance}")
    options = sources.options(arguments)
    graph = sources.read(arguments).graph
    weights = values.weights_for_graph(arguments, graph)
    inputs = values.inputs_for_graph(arguments, graph)
    compiled = graph.lower(**options).compile(iree_flags=arguments.iree_flags)
    module = compiled.load(device=arguments.device, weights=weights or None, threads=arguments.threads)

    check = EagerCheck(graph, module, weights, tolerance=arguments.tolerance)
    comparisons: list[Comparison] = []
    for call in range(arguments.calls):
        prefix = f"call {call + 1}, " if arguments.calls > 1 else ""
        found = check(values.inputs_for_graph(arguments, graph, call) if call else inputs)
        comparisons += [dataclasses.replace(each, name=prefix + each.name) for each in found]
    assert check.reference is not None
    notes = [*compiled.report.notes, *_weak_outputs(check.reference.outputs)]
    if is_random(graph.signature):
        notes.append("the graph draws random numbers, so only the types of its results were compared")
    for text in notes:
        terminal.note(f"note: {text}")

    ok = all(each.ok for each in comparisons)
    if arguments.json:
        terminal.say_json(
            {
                "ok": ok,
                "source": graph.source,
                "target": compiled.report.target,
                "tolerance": check.tolerance,
                "comparisons": [{**dataclasses.asdict(each), "ok": each.ok} for each in comparisons],
                "assumptions": graph.assumptions,
                "notes": [*graph.notes, *notes],
            }
        )
    else:
        _print(comparisons, graph.source, compiled.report.target, check.tolerance)
    return 0 if ok else 1


def _weak_outputs(outputs: list[Any]) -> list[str]:
    floats = [
        (n, as_array(o)) for n, o in enumerate(outputs) if is_torch(o) and o.is_floating_point() and o.numel()
    ]
    weak = [n for n, array in floats if not np.isfinite(array).any()]
    return (
        [f"eager's output {dtypes.spell_names(weak)} has no finite value, so it says little"] if weak else []
    )


def _print(comparisons: list[Comparison], source: str, target: str, tolerance: float) -> None:
    failed = [each for each in comparisons if not each.ok]
    for each in failed[:_LISTED] or (comparisons if len(comparisons) <= _LISTED else []):
        terminal.say(str(each))
    count = terminal.counted(len(comparisons), "comparison")
    if failed:
        terminal.say(f"FAIL: {source} differs from eager on {target} in {len(failed)} of {count}")
    else:
        worst = max((each.error for each in comparisons), default=0.0)
        terminal.say(
            f"PASS: {source} matches eager on {target} "
            f"({count}, largest error {worst:.2g}, tolerance {tolerance:g})"
        )
