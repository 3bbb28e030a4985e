"""Counts the dispatches of stock IREE, and the bytes that they move, as fxkiln's report counts its own.

What runs once at load is left out. So are IREE's copies and fills, which is in its favour.
"""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxkiln._base.errors import CompileError
from fxkiln._compiler import driver
from fxkiln._diagnose.bench.subject import Functional, Subject, Workload
from fxkiln.pipelines import Target

_SETTINGS = ((), ("--iree-opt-level=O3",))
_IREE_PROFILES = {
    "nvidia": "ampere",
    "amd": "rdna3",
    "mobile": "valhall4",
    "portable": "vp_android_baseline_2022",
}
_WITHOUT_WEIGHTS = ("--mlir-elide-elementsattrs-if-larger=64", "--mlir-elide-resource-strings-if-larger=64")


@dataclass(frozen=True)
class Traffic:
    dispatches: int
    bytes_moved: int


def stock_traffic(workload: Workload, target: Target) -> Traffic | None:
    """With the better of the settings that IREE compiles the workload's kernels with, if there is one."""
    from torch_mlir import fx

    subject = Subject(workload, widen=False)
    program = torch.export.export(Functional(subject), tuple(subject.fresh_inputs()))
    # Stock import fails on a buffer that is not persistent, and nothing else depends on the difference.
    for spec in program.graph_signature.input_specs:
        if spec.persistent is False and spec.target:
            spec.persistent, program.state_dict[spec.target] = True, program.constants.pop(spec.target)
    bytecode = io.BytesIO()
    fx.export_and_import(program).operation.write_bytecode(bytecode)
    arch = _IREE_PROFILES.get(target.arch, target.arch)
    device = [f"--iree-hal-target-device={target.kind}", f"--iree-{target.kind}-target={arch}"]
    counted = []
    for flags in _SETTINGS:
        # Constants are still hoisted out of the call; evaluating them now would only take time.
        chosen = [*device, *flags, "--iree-opt-const-eval=false", *_WITHOUT_WEIGHTS]
        if flow := _compiled(bytecode.getvalue(), [*chosen, "--compile-to=flow"]):
            counted.append((count(flow), flow, chosen))
    kernels_only = ["--compile-from=flow", "--compile-to=executable-targets"]
    for traffic, flow, chosen in sorted(counted, key=lambda each: each[0].dispatches * each[0].bytes_moved):
        if _compiled(flow, [*chosen, *kernels_only]):
            return traffic
    return None


def _compiled(mlir: bytes, flags: Sequence[str]) -> bytes | None:
    try:
        return driver.run_iree(mlir, flags, reproduce=False)
    except CompileError:
        return None


def _within(op: Any, name: str) -> Iterator[Any]:
    for inner in (inner for region in op.regions for block in region for inner in block):
        if inner.operation.name == name:
            yield inner.operation
        yield from _within(inner, name)


def count(flow: bytes) -> Traffic:
    """Of a module in IREE's flow dialect whose shapes are static."""
    from iree.compiler import ir

    with ir.Context():
        module = ir.Module.parse(flow)
        moved = {
            ir.StringAttr(function.attributes["sym_name"]).value: _bytes_moved(function)
            for executable in _within(module.operation, "flow.executable")
            for function in _within(executable, "func.func")
        }
        launched = [
            str(next(iter(ir.ArrayAttr(dispatch.attributes["entry_points"])))).rpartition("::@")[2].strip('"')
            for function in _within(module.operation, "util.func")
            for dispatch in _within(function, "flow.dispatch")
        ]
    return Traffic(len(launched), sum(moved[name] for name in launched))


def _bytes_moved(function: Any) -> int:
    def elements(value: Any) -> int:
        return math.prod(value.type.shape)

    stored = [op.operands[0] for op in _within(function, "iree_tensor_ext.dispatch.tensor.store")]
    touched = [(value, elements(value)) for value in stored]
    for load in _within(function, "iree_tensor_ext.dispatch.tensor.load"):
        value = load.results[0]
        # Of a table, only as much counts as is looked up.
        is_table = all(
            use.owner.operation.name in ("tensor.extract", "iree_linalg_ext.gather") for use in value.uses
        )
        most = max(map(elements, stored), default=0) if is_table else elements(value)
        touched.append((value, min(elements(value), most)))
    return sum(
        number * math.ceil(getattr(value.type.element_type, "width", 64) / 8) for value, number in touched
    )
