"""Compile a graph, run it, and compare its results and updates with eager PyTorch's."""

import argparse
import dataclasses
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._base import dtypes
from ..._base.errors import UsageError
from ..._base.report import Report
from ..._diagnose.against_eager import EagerCheck, copy_mutated, seeds, tolerance_for
from ..._diagnose.compare import Comparison
from ..._runtime.tensors import as_array, is_torch
from .. import graph_values, sources, terminal, values

if TYPE_CHECKING:
    from ..._diagnose.trial import TrialCompiler
    from ..._graph.graph import Graph

_LISTED, _WORST_LAYERS = 12, 5


def configure(parser: argparse.ArgumentParser) -> None:
    sources.add_source(parser)
    sources.add_target(parser)
    values.add_inputs(parser)
    values.add_device(parser)
    parser.add_argument(
        "--calls", type=int, default=1, metavar="N", help="calls in a row, on different values"
    )
    add_tolerance(parser)
    parser.add_argument(
        "--no-locate",
        action="store_true",
        help="do not search for the node and pass behind a mismatch, or the layers behind a loss",
    )
    parser.add_argument(
        "--nonfinite",
        action="store_true",
        help="do not compile: run eager in the graph's own dtypes, and find the first infinity or NaN",
    )
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")


def add_tolerance(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="overrides the default for the graph's dtype, or for --precision",
    )


def tolerance(arguments: argparse.Namespace, graph: "Graph") -> float:
    if arguments.tolerance is None:
        return tolerance_for(graph, arguments.precision)
    if not arguments.tolerance >= 0:
        raise UsageError(f"--tolerance must not be negative, got {arguments.tolerance}")
    return float(arguments.tolerance)


def builder(arguments: argparse.Namespace) -> "TrialCompiler":
    from ..._diagnose.trial import TrialCompiler

    return TrialCompiler(
        sources.options(arguments), arguments.iree_flags, arguments.device, arguments.threads
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.calls < 1:
        raise UsageError(f"--calls must be at least 1, got {arguments.calls}")
    options = sources.options(arguments)
    graph = sources.read(arguments).graph
    weights = graph_values.weights_for_graph(arguments, graph)
    if arguments.nonfinite:
        return _find_nonfinite(arguments, graph, weights)
    allowed = tolerance(arguments, graph)
    inputs = graph_values.inputs_for_graph(arguments, graph)
    compiled = graph.lower(**options).compile(iree_flags=arguments.iree_flags)
    module = compiled.load(
        device=arguments.device,
        weights=weights or None,
        threads=arguments.threads,
        seed=values.seed(arguments),
    )

    check = EagerCheck(graph, module, weights, tolerance=allowed)
    comparisons: list[Comparison] = []
    failed_on, worst = None, None
    for call in range(arguments.calls):
        prefix = f"call {call + 1}, " if arguments.calls > 1 else ""
        inputs = graph_values.inputs_for_graph(arguments, graph, call) if call else inputs
        before = copy_mutated(graph.signature, inputs), ChainMap(module.get_state(), weights)  # type: ignore[arg-type]
        with graph_values.saying_what_was_made_up(arguments, graph, call):
            found = check(inputs)
        if failed_on is None and not all(each.ok for each in found):
            failed_on = before
        if arguments.precision and (worst is None or check.loss > worst[0]):
            worst = check.loss, *before
        comparisons += [dataclasses.replace(each, name=prefix + each.name) for each in found]
    if not comparisons:
        raise UsageError(f"{graph.source} computes no result and updates nothing, so nothing can be compared")
    assert check.reference is not None
    notes = [*compiled.report.notes, *_weak_outputs(check.reference.outputs)]
    if seeds(graph.signature):
        notes.append("the graph draws random numbers, and eager was given the module's")
    for text in notes:
        terminal.note(f"note: {text}")

    ok, fault = failed_on is None, None
    if not arguments.json:
        _print(comparisons, graph.source, compiled.report.target, check.tolerance)
    narrowing = {} if worst is None else _loss(arguments, graph, compiled.report, *worst)
    if failed_on is not None and not arguments.no_locate and not arguments.precision:
        del module, check
        fault = _locate(arguments, graph, *failed_on)
    if arguments.json:
        terminal.say_json(
            {
                "ok": ok,
                "source": graph.source,
                "target": compiled.report.target,
                "tolerance": allowed,
                "comparisons": [{**dataclasses.asdict(each), "ok": each.ok} for each in comparisons],
                "fault": fault,
                **narrowing,
                "assumptions": graph.assumptions,
                "notes": [*graph.notes, *notes],
            }
        )
    return 0 if ok else 1


def _loss(
    arguments: argparse.Namespace,
    graph: "Graph",
    report: Report,
    loss: float,
    inputs: Sequence[Any],
    weights: Mapping[str, Any],
) -> dict[str, Any]:
    from ..._diagnose.losses import loss_by_layer
    from ..._graph import stepping

    operands = stepping.placeholder_values(graph, inputs, weights)
    layers = [] if arguments.no_locate else loss_by_layer(graph, operands, report)
    if not arguments.json:
        terminal.say(f"loss at {arguments.precision}: {loss:.2g} of the norm of eager's result in f32")
        rows = [
            [each.node, each.precision, f"{own:.2g}", each.weight, each.location]
            for each, own in layers[:_WORST_LAYERS]
        ]
        if rows:
            terminal.say_table([["layer", "precision", "loss alone", "weight", ""], *rows], right=(2,))
            terminal.say(f"  try: --keep-f32 {rows[0][0]}, to exempt the layer that loses most")
    listed = [{**dataclasses.asdict(each), "loss": own} for each, own in layers]
    return {"precision": arguments.precision, "loss": loss, "layers": listed}


def _locate(
    arguments: argparse.Namespace, graph: "Graph", inputs: Sequence[Any], weights: Mapping[str, Any]
) -> dict[str, Any]:
    from ..._diagnose import locate, trial
    from ..._graph import stepping
    from .. import findings

    judge = trial.Judge(
        graph, stepping.placeholder_values(graph, inputs, weights), tolerance(arguments, graph)
    )
    facts = findings.of_fault(graph, locate.locate(judge, builder(arguments)))
    if not arguments.json:
        findings.say_fault(facts)
    return facts


def _find_nonfinite(arguments: argparse.Namespace, graph: "Graph", weights: Mapping[str, Any]) -> int:
    from ..._diagnose import nonfinite
    from ..._graph import stepping
    from .. import findings

    for call in range(arguments.calls):
        operands = stepping.placeholder_values(
            graph, graph_values.inputs_for_graph(arguments, graph, call), weights
        )
        # Only the primitives know which nodes are kept in f32.
        scan = nonfinite.scan(graph, operands, primitives=bool(arguments.keep_f32))
        if scan.first is not None:
            break
    facts = {
        "ok": scan.first is None,
        "source": graph.source,
        **findings.of_scan(graph, scan, arguments.keep_f32),
    }
    if arguments.json:
        terminal.say_json(facts | {"assumptions": graph.assumptions, "notes": graph.notes})
    else:
        findings.say_scan(facts)
    return 0 if scan.first is None else 1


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
