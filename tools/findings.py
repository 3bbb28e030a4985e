"""How `check` words a located fault and a non-finite value."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._diagnose.locate import DECOMPOSITION, KERNELS
from .._graph import stepping
from . import terminal

if TYPE_CHECKING:
    from .._diagnose.locate import Fault
    from .._diagnose.nonfinite import Range, Scan
    from .._graph.graph import Graph
    from .._graph.specs import Origin

_LISTED = 5
_PASS_NOTES = {
    DECOMPOSITION: " (its primitives differ from it even in eager)",
    KERNELS: " (the mismatch remains without any optional pass)",
}


def _place(graph: "Graph", origin: "Origin | None") -> dict[str, Any]:
    if origin is None:
        return dict.fromkeys(("node", "op", "file", "line", "model"))
    node = stepping.source_operations(graph).get(origin.node)
    op = node and stepping.operation_name(node)
    return {"node": origin.node, "op": op, "file": origin.file, "line": origin.line, "model": origin.model}


def _say_place(title: str, place: dict[str, Any]) -> None:
    terminal.say(f"{title}: {place['node']}" + (f" ({place['op']})" if place["op"] else ""))
    terminal.say(f"  at {place['file']}" + (f":{place['line']}" if place["line"] else ""))
    if place["model"]:
        terminal.say(f"  model: {place['model']}")


def of_fault(graph: "Graph", fault: "Fault") -> dict[str, Any]:
    return {
        **_place(graph, fault.origin),
        "error": fault.difference and fault.difference.error,
        "problem": fault.difference and fault.difference.problem,
        "pass": fault.pass_name,
        "skip": fault.cure,
        "confirmed": fault.confirmed,
        "notes": fault.notes,
    }


def say_fault(facts: dict[str, Any]) -> None:
    if facts["node"]:
        _say_place("first wrong node", facts)
        terminal.say("  " + (facts["problem"] or f"error {facts['error']:.2g}"))
        if facts["confirmed"] and facts["pass"] != DECOMPOSITION:
            terminal.say("  confirmed on the whole graph")
    if facts["pass"]:
        terminal.say(f"introduced by: {facts['pass']}{_PASS_NOTES.get(facts['pass'], '')}")
    if facts["skip"]:
        terminal.say(f"  the graph matches eager with {' '.join(f'--skip {name}' for name in facts['skip'])}")
    for text in facts["notes"]:
        terminal.say(f"note: {text}")


def of_scan(graph: "Graph", scan: "Scan", kept: Sequence[str]) -> dict[str, Any]:
    first = scan.first
    return {
        "nonfinite": first
        and {
            **_place(graph, first.origin),
            "operands": first.operands,
            "result": first.result,
            "widened": first.wide,
            "overflow": first.is_overflow,
            "keep_f32": list(dict.fromkeys([*kept, *scan.too_large])) if scan.too_large else [],
        },
        "deliberate": list(dict.fromkeys(event.origin.node for event in scan.ignored)),
        "given_nonfinite": scan.given,
    }


def _range_row(label: str, values: "Range") -> list[str]:
    parts = [] if values.low is None else [f"{values.low:.5g} to {values.high:.5g}"]
    parts += [
        f"{count} {kind}" for count, kind in ((values.infinities, "infinite"), (values.nans, "NaN")) if count
    ]
    return [label, "x".join([*map(str, values.shape), values.dtype]), ", ".join(parts) or "empty"]


def say_scan(facts: dict[str, Any]) -> None:
    for given in facts["given_nonfinite"][:_LISTED]:
        terminal.note(f"note: {given.name} is not finite to begin with ({_range_row('', given)[2]})")
    if names := facts["deliberate"]:
        more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
        terminal.note(f"note: taken for masks or guarded values: {', '.join(names[:_LISTED])}{more}")
    if (first := facts["nonfinite"]) is None:
        terminal.say(f"PASS: no node of {facts['source']} turns finite values into infinity or NaN")
        return
    _say_place("first non-finite node", first)
    rows = [_range_row(f"input {operand.name}", operand) for operand in first["operands"]]
    rows.append(_range_row("result", first["result"]))
    if first["widened"] is not None:
        rows.append(_range_row(f"result in {first['widened'].dtype}", first["widened"]))
    terminal.say_table(rows, indent="  ")
    if first["keep_f32"]:
        terminal.say(f"  try: --keep-f32 {shlex.quote(','.join(first['keep_f32']))}")
    what = f"overflows {first['result'].dtype}" if first["overflow"] else "makes values that are not finite"
    terminal.say(f"FAIL: {first['node']} {what} in {facts['source']}")
