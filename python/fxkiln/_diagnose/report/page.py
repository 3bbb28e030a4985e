"""One self-contained page. All that comes from the graph is JSON, which the script shows only as text."""

import base64
import bisect
import hashlib
import json
import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import TYPE_CHECKING, Any

from ..._base.report import Report, Rewrite
from ..._compiler.listings import Listing
from ..._graph import stepping

if TYPE_CHECKING:
    from ..._graph.graph import Graph
    from ..bench.profile import Profile

_WIDEST_LINE = 600


@dataclass
class Contents:
    title: str
    report: Report
    graph: "Graph | None" = None
    listings: Sequence[Listing] = ()
    profile: "Profile | None" = None
    # The lines of each file that nodes come from.
    files: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def dump_lines(source: str) -> dict[str, list[str]]:
    """Only the dump itself: the model's files that it names are not opened."""
    from ..._sources.dumps import _contents, text

    name, data = _contents(source)
    document = text.load(data)
    lines = [""] * max(document.numbers, default=0)
    for number, line in zip(document.numbers, document.lines, strict=True):
        lines[number - 1] += line
    return {name: lines}


def code_lines(graph: "Graph") -> dict[str, list[str]]:
    """The Python files that a live model was traced in."""
    origins = (node.meta.get("fxkiln") for node in graph.original.graph.nodes)
    names = dict.fromkeys(o.file for o in origins if o and o.line and o.file.endswith(".py"))
    return {name: [line.rstrip("\n") for line in linecache.getlines(name)] for name in names}


def render(contents: Contents) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # No "<" may reach the HTML parser, or a name could close the element that holds the data.
    data = json.dumps(_data(contents), separators=(",", ":")).replace("<", "\\u003c")
    parts = {"style": style, "script": script, "digest": digest, "data": data}
    return re.sub(r"\{\{(\w+)\}\}", lambda mark: parts[mark[1]], template)


class _Nodes:
    """The source's nodes, numbered."""

    def __init__(self, contents: Contents) -> None:
        self.rows: list[dict[str, Any]] = []
        self.numbers: dict[str, int] = {}
        self._files = {name: number for number, name in enumerate(contents.files)}
        if contents.graph is not None:
            for name, node in stepping.source_operations(contents.graph).items():
                origin = stepping.origin(node)
                self._add(name, stepping.operation_name(node), f"{origin.file}:{origin.line}", origin.model)
            for node in contents.graph.module.graph.nodes:
                declared, number = node.meta.get("type"), self.numbers.get(stepping.origin(node).node)
                if number is not None and hasattr(declared, "shape"):
                    self.rows[number]["type"] = f"{declared.dtype}[{', '.join(map(str, declared.shape))}]"
        for dispatch in contents.report.dispatches:
            for op in dispatch.ops:
                if op.node not in self.numbers:
                    self._add(op.node, op.op, op.location, "")

    def place(self, location: str) -> dict[str, Any]:
        file, _, line = location.rpartition(":")
        if not line.isdecimal():
            return {"place": location, "file": None, "line": 0}
        shown = file.rpartition("/")[2] + (f":{line}" if int(line) else "")
        return {"place": shown, "file": self._files.get(file) if int(line) else None, "line": int(line)}

    def _add(self, name: str, op: str, location: str, model: str) -> None:
        self.numbers[name] = len(self.rows)
        self.rows.append({"name": name, "op": op, "type": "", "model": model, **self.place(location)})


def _data(contents: Contents) -> dict[str, Any]:
    report, profile, nodes = contents.report, contents.profile, _Nodes(contents)

    def rewrite(entry: Rewrite) -> dict[str, Any]:
        return {
            "pass": entry.pass_name,
            "rule": entry.rule,
            "reason": entry.reason,
            **nodes.place(entry.location),
        }

    return {
        "title": contents.title,
        "target": report.target,
        "notes": list(dict.fromkeys([*contents.notes, *report.notes])),
        "workspace": report.workspace_bytes,
        "timing": profile
        and {"call": profile.call_seconds, "flops": profile.fma_peak_flops, "bytes": profile.bandwidth_bytes},
        "kernels": _kernels(contents, nodes),
        "nodes": nodes.rows,
        "rewrites": [*map(rewrite, report.declined), *map(rewrite, report.fused)],
        "passes": [{"name": each.name, "did": each.describe()} for each in report.passes],
        "stages": _stages(contents.listings, nodes),
        "files": [{"name": name, "lines": _clipped(lines)} for name, lines in contents.files.items()],
    }


def _kernels(contents: Contents, nodes: _Nodes) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {
            "name": dispatch.kernel,
            "kind": dispatch.kind,
            "atLoad": dispatch.at_load,
            "flops": dispatch.flops,
            "bytes": dispatch.bytes_moved,
            "nodes": sorted({nodes.numbers[op.node] for op in dispatch.ops}),
        }
        for dispatch in contents.report.dispatches
    ]
    if contents.graph is not None:
        _adopt_absorbed_nodes(contents.graph, rows, nodes)
    if (profile := contents.profile) is not None:
        for row, timed in zip((row for row in rows if not row["atLoad"]), profile.kernels, strict=True):
            row |= {"seconds": timed.seconds, "peak": profile.share_of_peak(timed)}
    return rows


def _adopt_absorbed_nodes(graph: "Graph", kernels: Sequence[dict[str, Any]], nodes: _Nodes) -> None:
    """A node that a pass fused away, such as the exp of a softmax, joins the kernel of its first user."""
    homes = {number: kernel for kernel in reversed(kernels) for number in kernel["nodes"]}

    def number_of(node: Any) -> int | None:
        return nodes.numbers.get(stepping.origin(node).node) if stepping.is_call(node) else None

    for node in reversed(graph.original.graph.nodes):
        users = [user for user in map(number_of, node.users) if user in homes]
        if users and (number := number_of(node)) is not None and number not in homes:
            homes[number] = homes[users[0]]
            bisect.insort(homes[number]["nodes"], number)


def _stages(listings: Sequence[Listing], nodes: _Nodes) -> list[dict[str, Any]]:
    """A stage that changed nothing has no lines of its own."""
    stages: list[dict[str, Any]] = []
    for previous, stage in zip([None, *listings], listings, strict=False):
        if previous is not None and previous.text == stage.text:
            stages.append({"name": stage.stage})
            continue
        links = {line: nodes.numbers[name] for line, name in stage.nodes.items() if name in nodes.numbers}
        lines = _clipped(stage.text.split("\n"))
        stages.append({"name": stage.stage, "lines": lines, "nodes": links, "isLoops": stage.is_loops})
    return stages


def _clipped(lines: Sequence[str]) -> list[str]:
    return [line if len(line) <= _WIDEST_LINE else f"{line[:_WIDEST_LINE]} …" for line in lines]
