"""A live model through `torch.export`, as a function from flat arguments to flat results."""

import contextlib
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import SLoc
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from ..._base.dtypes import spell_names
from ..._base.signature import Tree
from ..._graph import trees
from .call import Call
from .failures import explaining, place_in, running_frame
from .python_state import Buffers, PythonState
from .recurrences import tracing_packed_sequences
from .results import opened
from .stand_ins import traceable_layers
from .symbolic_builtins import BUILTINS, Namespace, shadowing_builtins
from .watcher import Watcher

# What the names of weights begin with.
PREFIX = "captured."

# Per leaf, its dynamic axes; an integer's key is None.
Dimensions = Sequence[Mapping[int | None, Any]]


@dataclass
class Findings:
    output_tree: Tree = field(default_factory=Tree)
    assigned: list[str] = field(default_factory=list)
    iterators: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # By leaf and axis, the model's line at which a dynamic size became fixed.
    fixed_at: dict[tuple[int, int | None], str] = field(default_factory=dict)
    # By their ids, the globals of code that asked about a dynamic size and may have called `int` or `len`.
    namespaces: dict[int, Namespace] = field(default_factory=dict)

    def note_guard(self, *_: Any) -> SLoc:
        """Gives the place of the guard that is being added."""
        if (found := running_frame()) is None:
            return SLoc("", None)
        if not BUILTINS.keys().isdisjoint(found[0].f_code.co_names):
            self.namespaces[id(found[0].f_globals)] = found[0].f_globals
        return SLoc(place_in(*found), None)


@dataclass
class Export:
    program: ExportedProgram
    findings: Findings
    # Per leaf, the program's fake value for it, or None for a constant.
    traced: list[Any]


def label_of(model: Any) -> str:
    return str(getattr(model, "__qualname__", type(model).__qualname__))


def export(model: Any, call: Call, leaves: Sequence[Any], dynamic: Dimensions, calls: int = 1) -> Export:
    """Traces `calls` calls in a row, each on leaves of its own, and keeps the results of the last."""
    with shadowing_builtins(call.shadowed), traceable_layers():
        return call.checks.settled(lambda: _export(model, call, leaves, dynamic, calls))


def _export(model: Any, call: Call, leaves: Sequence[Any], dynamic: Dimensions, calls: int) -> Export:
    varying = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) or dynamic[index]]
    owner, findings = _owner(model), Findings()
    names = _names_of_examples(call, varying)
    states: list[PythonState] = []

    def run_traced(*given: Any) -> tuple[Any, ...]:
        sizes = dict(_symbolic_sizes(dict(zip(varying, given, strict=False))))
        names.update({str(size): call.name_of(*place) for place, size in reversed(sizes.items())})
        for size in sizes.values():
            size.node.shape_env._get_sloc = findings.note_guard
        states.append(state := PythonState({"": model}))
        buffers, values = Buffers(owner), iter(given)
        try:
            for _ in range(calls):
                mine = dict(zip(varying, values, strict=False))
                args, kwargs = call.arguments([mine.get(index, leaf) for index, leaf in enumerate(leaves)])
                arguments = PythonState(call.by_name(args, kwargs))
                with Watcher(), tracing_packed_sequences(), call.checks.guarding():
                    result = model(*args, **kwargs)
                results, findings.output_tree = trees.flatten(result, lambda o: opened(o, findings.notes))
                results = buffers.store(results)
                if changed := arguments.restore():
                    findings.notes.append(f"calls do not change the caller's {spell_names(changed)}")
        finally:
            findings.assigned, findings.iterators = state.restore_objects(), state.iterators
        for place, size in sizes.items():
            if fixed := size.node.shape_env.replacements_slocs.get(size.node._expr):
                findings.fixed_at[place] = fixed.framework_loc
        return tuple(results)

    class Flat(nn.Module):
        def forward(self, *given: Any) -> tuple[Any, ...]:
            return run_traced(*given)

    flat = Flat()
    flat.add_module(PREFIX.rstrip("."), owner)
    # A new object per leaf: PyTorch 2.13's export would take one tensor passed twice for one input.
    examples = pytree.tree_map_only(Tensor, Tensor.detach, tuple(leaves[i] for i in varying * calls))
    hints = tuple(_hints(dynamic[index]) for index in varying * calls)
    shapes = (hints,) if any(hints) else None
    try:
        # Without this, PyTorch 2.13's export assumes that no dynamic size is 1 and leaves no trace of having
        # done so.
        oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
        with explaining(label_of(model), names), quietly(), torch.no_grad(), oblivious:
            program = torch.export.export(flat, examples, dynamic_shapes=shapes, strict=False)
        states[0].unshare(program.constants.values())
    finally:
        findings.assigned += states[0].restore_arrays() if states else []
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    values = (node.meta.get("val") for node, spec in inputs if spec.kind == InputKind.USER_INPUT)
    traced = dict(zip(varying, values, strict=False))
    return Export(program, findings, [traced.get(index) for index in range(len(leaves))])


def _names_of_examples(call: Call, varying: Sequence[int]) -> dict[str, str]:
    """The user's name for what export calls each argument of `Flat`."""
    spellings = ("L['given'][{}]", "L['args'][0][{}]", "inputs['given'][{}]", "given_{}")
    return {each.format(n): call.names[index] for n, index in enumerate(varying) for each in spellings}


def _symbolic_sizes(leaves: Mapping[int, Any]) -> Iterator[tuple[tuple[int, int | None], Any]]:
    for index, leaf in leaves.items():
        sizes: Any = enumerate(leaf.shape) if isinstance(leaf, Tensor) else [(None, leaf)]
        yield from (((index, axis), size) for axis, size in sizes if isinstance(size, torch.SymInt))


def _hints(dims: Mapping[int | None, Any]) -> Any:
    """Dimensions are related, bounded and checked later: PyTorch 2.13's export rejects guards on them."""
    hints = {
        axis: Dim.AUTO if hasattr(dim, "__name__") else Dim.AUTO(min=dim.min, max=dim.max)
        for axis, dim in dims.items()
    }
    return hints.get(None, hints)


def _owner(model: Any) -> nn.Module:
    """A module whose parameters and buffers are those that `model` can reach, under their usual names."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(getattr(model, "__self__", None), nn.Module):
        return model.__self__
    owner = nn.Module()
    if inspect.isfunction(model):
        with contextlib.suppress(ValueError):  # A closure cell that is still empty.
            reachable = inspect.getclosurevars(model)
            for name, value in {**reachable.globals, **reachable.nonlocals}.items():
                if isinstance(value, nn.Module) and not hasattr(owner, name):
                    owner.add_module(name, value)
    return owner


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export logs, warns and prints about what it then raises or handles."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
