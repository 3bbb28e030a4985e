"""Describe a source or a compiled module: signature, weights, fusions, dispatches and bytes moved."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._base import dtypes
from ..._base.errors import CompileError, UnsupportedOpError
from ..._base.report import Report
from ..._base.signature import Input, Output, Signature, Weight
from ..._runtime.program import CompiledProgram
from .. import sources, terminal, values

_LISTED = 20


def configure(parser: argparse.ArgumentParser) -> None:
    sources.add_source(parser, also="; or a .vmfb module")
    sources.add_target(parser)
    parser.add_argument("--all", action="store_true", help="list everything, including each dispatch")
    parser.add_argument("--json", action="store_true", help="print the description as JSON")
    parser.add_argument(
        "--html", metavar="FILE", help="write a page of kernels, times, fusions and IR instead"
    )
    parser.add_argument("--no-time", action="store_true", help="with --html, do not run the graph")
    values.add_inputs(parser)
    parser.add_argument("--threads", type=int, metavar="N", help="with --html, the CPU threads to time with")


def main(arguments: argparse.Namespace) -> int:
    if arguments.html is not None:
        from .. import html_report

        return html_report.write(arguments)
    path = Path(arguments.source)
    facts = (
        _of_module(path) if path.suffix == ".vmfb" or CompiledProgram.is_at(path) else _of_source(arguments)
    )
    failure = facts.pop("failure", None)
    if arguments.json:
        terminal.say_json(facts | ({"error": str(failure)} if failure else {}))
    else:
        _print(facts, None if arguments.all else _LISTED)
    if failure:
        raise failure
    return 0


def _of_report(report: Report) -> dict[str, Any]:
    per_call = [dispatch for dispatch in report.dispatches if not dispatch.at_load]
    return {
        "target": report.target,
        "dispatches": len(per_call),
        "bytes_moved": sum(dispatch.bytes_moved for dispatch in per_call),
        "flops": sum(dispatch.flops for dispatch in per_call),
        "report": report,
    }


def _of_module(path: Path) -> dict[str, Any]:
    manifest = CompiledProgram.read(path).manifest
    return {
        "source": str(path),
        "format_version": manifest.format_version,
        "required_features": manifest.requirements.features,
        "entry_points": manifest.entry_points,
        "weights": list(manifest.weights.values()),
        "missing_weights": [
            n for n, w in manifest.weights.items() if n not in manifest.saved and w.role != "seed"
        ],
        **_of_report(manifest.report),
    }


def _of_source(arguments: argparse.Namespace) -> dict[str, Any]:
    from ..._runtime.weights import WeightSet
    from ..._sources.dumps import list_graphs

    options = sources.options(arguments)
    facts: dict[str, Any] = {"source": arguments.source}
    if sources.is_dump(arguments.source):
        facts["graphs"] = list_graphs(arguments.source)
        if len(facts["graphs"]) > 1 and arguments.select is None:
            return facts
    graph = sources.read(arguments, quiet=True).graph
    weights = {weight.name: weight for weight in graph.signature.weights}
    calls = [node for node in graph.original.graph.nodes if node.op.startswith("call")]
    facts |= {
        "entry_points": {"main": graph.signature},
        "weights": list(weights.values()),
        "missing_weights": WeightSet(weights).filled_from(graph.weights).missing,
        "assumptions": graph.assumptions,
        "notes": graph.notes,
        "operations": dict(Counter(_operation_name(node.target) for node in calls).most_common()),
    }
    try:
        return facts | _of_report(graph.lower(**options).report)
    except (UnsupportedOpError, CompileError) as error:
        # What was read is still worth seeing.
        return facts | {"failure": error}


def _operation_name(target: Any) -> str:
    return str(target) if hasattr(target, "overloadpacket") else getattr(target, "__name__", str(target))


def _section(title: str, rows: Sequence[Sequence[str]], limit: int | None, right: Sequence[int] = ()) -> None:
    if rows:
        terminal.say(f"{title}:")
        terminal.say_table(rows[:limit], right, indent="  ")
        if limit is not None and len(rows) > limit:
            terminal.say(f"  and {len(rows) - limit} more (--all lists them)")


def _describe(leaf: Input | Output) -> str:
    if leaf.type is not None:
        return dtypes.spell(leaf.type)
    return f"constant {leaf.value!r}" if leaf.kind == "constant" else f"{leaf.kind} {leaf.value}"


def _print_signature(prefix: str, signature: Signature, limit: int | None) -> None:
    inputs = [
        [spec.name, _describe(spec), "updated in place" if spec.mutated else "" if spec.used else "unused"]
        for spec in signature.inputs
    ]
    _section(f"{prefix}inputs ({len(inputs)})", inputs, limit)
    outputs = [[str(position), _describe(output)] for position, output in enumerate(signature.outputs)]
    _section(f"{prefix}outputs ({len(outputs)})", outputs, limit)
    ranges = [
        [f"{s.name} >= {s.minimum}" if s.maximum is None else f"{s.minimum} <= {s.name} <= {s.maximum}"]
        for s in signature.symbols
    ]
    _section(f"{prefix}dynamic sizes", ranges + [[constraint] for constraint in signature.constraints], limit)


def _print_weights(weights: Sequence[Weight], missing: Sequence[str], limit: int | None) -> None:
    absent = set(missing)
    rows = [
        [w.name, dtypes.spell(w.type), "state" if w.mutated else "", "no value" if w.name in absent else ""]
        for w in weights
    ]
    total = terminal.size(sum(dtypes.byte_count(weight.type) for weight in weights))
    _section(f"weights ({len(weights)}, {total}, {len(absent)} without a value)", rows, limit)


def _counts(counts: Mapping[str, int]) -> list[list[str]]:
    return [[str(count), name] for name, count in Counter(counts).most_common()]


def _print(facts: Mapping[str, Any], limit: int | None) -> None:
    graphs = facts.get("graphs", [])
    terminal.say(facts["source"] + (f": {graphs[0].format}" if len(graphs) == 1 else ""))
    if len(graphs) > 1:
        rows = [[str(g.index), f"line {g.line}", g.format, g.title] for g in graphs]
        _section(f"graphs ({len(graphs)}; --select N picks one)", rows, None, right=(0,))
    entry_points = facts.get("entry_points", {})
    for name, signature in entry_points.items():
        _print_signature(f"{name}: " if len(entry_points) > 1 else "", signature, limit)
    _print_weights(facts.get("weights", []), facts.get("missing_weights", []), limit)
    _section("assumed", [[text] for text in facts.get("assumptions", ())], None)
    _section("operations", _counts(facts.get("operations", {})), limit, right=(0,))
    report = facts.get("report")
    _section("notes", [[text] for text in (*facts.get("notes", ()), *(report.notes if report else ()))], None)
    if report is None:
        return
    active = [each for each in report.passes if limit is None or each.applied]
    _section("passes", [[each.name, each.describe()] for each in active], None)
    _section("fused", _counts(Counter(f"{r.pass_name}: {r.rule}" for r in report.fused)), limit, right=(0,))
    _section(
        "declined", _counts(Counter(f"{r.pass_name}: {r.reason}" for r in report.declined)), limit, right=(0,)
    )
    _section(
        "narrowed", [[each.node, each.precision, each.weight, each.reason] for each in report.narrowed], limit
    )
    _section("not narrowed", [[each.node, each.reason] for each in report.not_narrowed], limit)
    if limit is None:
        rows = [
            [
                d.kernel,
                d.kind,
                f"{d.flops} FLOP",
                terminal.size(d.bytes_moved),
                "at load" if d.at_load else "",
            ]
            for d in report.dispatches
        ]
        _section("kernel launches", rows, None, right=(2, 3))
    terminal.say(f"target: {facts['target']}")
    terminal.say(
        f"dispatches: {facts['dispatches']}, and {len(report.dispatches) - facts['dispatches']} at load"
    )
    terminal.say(f"bytes moved: {facts['bytes_moved']} ({terminal.size(facts['bytes_moved'])})")
    terminal.say(f"arithmetic: {facts['flops'] / 1e9:.3g} GFLOP")
    terminal.say(f"workspace: {terminal.size(report.workspace_bytes)}")
