"""Live PyTorch to a Graph, through `torch.export`."""

import contextlib
import dataclasses
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from .._errors import CaptureError, Error, ReadError
from .._graph import Graph
from .._signature import Size, Tree
from . import trees
from .call import Call
from .complex_numbers import as_pairs
from .exported import DynamicSizes, Unlifted, input_spec, unlift
from .python_state import Attributes, Watcher
from .trace import build_graph

_PREFIX = "captured."


def capture(
    model: Any,
    args: Sequence[Any] | None = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> Graph:
    """Traces a module or function on example arguments, or converts an ExportedProgram."""
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise CaptureError(
                "an ExportedProgram has its shapes already; give dynamic_shapes to torch.export"
            )
        return from_program(model, "<exported program>")
    if not callable(model):
        raise CaptureError(
            f"expected a module, a function or an ExportedProgram, not a {type(model).__name__}"
        )
    if args is not None and not isinstance(args, list | tuple):
        raise CaptureError(
            f"the example arguments must be a tuple, such as (x,), not a {type(args).__name__}"
        )
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args or ()), kwargs)
    call = Call(model.forward if isinstance(model, nn.Module) else model, args or (), kwargs or {})
    dynamic = call.dynamic_dimensions(dynamic_shapes)
    label = getattr(model, "__qualname__", type(model).__qualname__)
    flat = FlatModel(model, call, dynamic)
    parts = unlift(_export(flat, dynamic, label), label, _PREFIX)
    if flat.assigned:
        _check_calls_are_alike(parts, FlatModel(model, call, dynamic, calls=2), dynamic, label)

    sizes, traced, inputs = DynamicSizes(), iter(parts.examples), []
    for name, leaf, dims, varies in zip(call.names, call.leaves, dynamic, flat.varying, strict=True):
        inputs.append(input_spec(name, leaf, _sizes(sizes, leaf, dims, next(traced)) if varies else []))
    sizes.add_guards()
    _add_constant_placeholders(parts.graph, flat.varying)
    return _build(parts, inputs, sizes, call.tree, flat.output_tree, call.leaves, label, flat.notes)


def _sizes(sizes: DynamicSizes, leaf: Any, dims: Mapping[int | None, Any], traced: Any) -> list[Size]:
    if not isinstance(leaf, Tensor):
        return [sizes.declared(dims[None], leaf, traced)]
    pairs = enumerate(zip(leaf.shape, traced.shape, strict=True))
    return [sizes.declared(dims[axis], *pair) if axis in dims else pair[0] for axis, pair in pairs]


def _add_constant_placeholders(graph: fx.Graph, varying: Sequence[bool]) -> None:
    """Export saw only the leaves that vary, but the signature lists them all."""
    traced = iter(graph.find_nodes(op="placeholder"))
    with graph.inserting_before(None):
        start = graph.create_node("get_attr", "start")
    for index, varies in enumerate(varying):
        start.prepend(next(traced) if varies else graph.create_node("placeholder", f"constant {index}"))
    graph.erase_node(start)


def _check_calls_are_alike(first: Unlifted, twice: "FlatModel", dynamic: Any, label: str) -> None:
    """Attributes that a call assigns may be caches or records, but not state that the next call uses."""
    second = unlift(_export(twice, dynamic, label), label, _PREFIX)
    if first.fingerprint(0) != second.fingerprint(len(first.examples)):
        raise CaptureError(
            f"{label} keeps state between calls in Python attributes ({', '.join(twice.assigned[:5])}), "
            "which a compiled module would forget\n  try: hold it in a buffer (register_buffer), or pass it "
            "in and return it"
        )


class FlatModel(nn.Module):
    """The model as a function from the leaves that vary to flat results, which export always accepts.

    It takes those leaves `calls` times over, calls the model on each set, and returns the last results.
    """

    def __init__(
        self, model: Any, call: Call, dynamic: Sequence[Mapping[int | None, Any]], calls: int = 1
    ) -> None:
        super().__init__()
        self.calls = calls
        self.captured = _owner(model)
        self.varying = [
            isinstance(leaf, Tensor) or bool(d) for leaf, d in zip(call.leaves, dynamic, strict=True)
        ]
        self.examples = lambda: tuple(
            leaf.detach() if isinstance(leaf, Tensor) else leaf
            for _ in range(calls)
            for leaf, flag in zip(call.leaves, self.varying, strict=True)
            if flag
        )
        # Export restores a module's attributes after tracing, so the findings live in a closure.
        found: dict[str, Any] = {"notes": []}
        self._found = lambda: found

        def run_traced(varying: Sequence[Any]) -> list[Any]:
            given = iter(varying)
            attributes = Attributes(self.captured)
            try:
                for _ in range(calls):
                    pairs = zip(call.leaves, self.varying, strict=True)
                    args, kwargs = call.arguments([next(given) if flag else leaf for leaf, flag in pairs])
                    with Watcher():
                        result = model(*args, **kwargs)
                leaves, found["tree"] = trees.flatten(result, lambda o: _opened(o, found["notes"]))
            finally:
                found["assigned"] = attributes.restore()
            return leaves

        self._run = run_traced

    def forward(self, *varying: Any) -> tuple[Any, ...]:
        return tuple(self._run(varying))

    @property
    def output_tree(self) -> Tree:
        return self._found()["tree"]

    @property
    def assigned(self) -> list[str]:
        return self._found()["assigned"]

    @property
    def notes(self) -> list[str]:
        lost = [f"calls do not assign the model's {', '.join(self.assigned[:5])}"] if self.assigned else []
        return [*dict.fromkeys(self._found()["notes"]), *lost]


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


def _opened(value: Any, notes: list[str]) -> Any:
    """An object among the results, such as a key-value cache, as a tuple of what it holds."""
    if value is None or isinstance(
        value, Tensor | bool | int | float | str | torch.SymInt | torch.SymFloat | torch.SymBool
    ):
        return value
    name = type(value).__name__
    if not pytree.tree_is_leaf(value):
        contents = tuple(pytree.tree_leaves(value))
    elif hasattr(value, "__iter__"):
        contents = tuple(value)
    else:
        raise CaptureError(
            f"the model returns a {name}; results must be tensors, numbers or containers of them"
        )
    notes.append(f"the model's {name} is returned as a tuple of its contents")
    return contents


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


def _hint(dim: Any) -> Any:
    """Named dimensions are related and bounded afterwards: export would reject any guard on them."""
    return Dim.DYNAMIC if hasattr(dim, "__name__") else dim


def _export(flat: FlatModel, dynamic: Sequence[Mapping[int | None, Any]], label: str) -> ExportedProgram:
    hints = tuple(
        _hint(dims[None]) if None in dims else {axis: _hint(dim) for axis, dim in dims.items()}
        for dims, varies in zip(dynamic, flat.varying, strict=True)
        if varies
    )
    try:
        # Without this, export assumes that no dynamic size is 1 and leaves no trace of having done so.
        with quietly(), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            shapes = (hints * flat.calls,) if any(hints) else None
            return torch.export.export(flat, flat.examples(), dynamic_shapes=shapes, strict=False)
    except Error:
        raise
    except Exception as error:
        raise CaptureError(f"PyTorch could not trace {label}: {type(error).__name__}: {error}") from error


def from_program(program: ExportedProgram, label: str) -> Graph:
    parts = unlift(program, label)
    count = len(parts.examples)
    args, kwargs = pytree.tree_unflatten(list(range(count)), program.call_spec.in_spec)
    recorded = program.module_call_graph[0].signature
    names = list(getattr(recorded, "forward_arg_names", None) or ())[: len(args)]
    names += [f"arg{index}" for index in range(len(names), len(args))]
    order, input_tree = trees.flatten(dict(zip(names, args, strict=True)) | kwargs)
    results = parts.graph.output_node()
    structure = pytree.tree_unflatten(list(results.args[0]), program.call_spec.out_spec)  # type: ignore[arg-type]
    leaves, output_tree = trees.flatten(structure)
    results.args = (tuple(leaves),)
    if order != list(range(count)):
        raise CaptureError(f"{label} takes an argument of a class that is not a container or dataclass")

    sizes, inputs = DynamicSizes(), []
    for name, example in zip(trees.leaf_names(input_tree), parts.examples, strict=True):
        traced = (
            example.shape if isinstance(example, Tensor) else [example] * isinstance(example, torch.SymInt)
        )
        inputs.append(
            input_spec(name, example, [sizes.inferred(s, program.range_constraints) for s in traced])
        )
    sizes.add_guards()
    examples = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
    return _build(parts, inputs, sizes, input_tree, output_tree, examples, label, [])


def _build(
    parts: Unlifted,
    inputs: Sequence[Any],
    sizes: DynamicSizes,
    input_tree: Tree,
    output_tree: Tree,
    examples: Sequence[Any],
    label: str,
    notes: Sequence[str],
) -> Graph:
    try:
        graph = build_graph(
            parts.graph,
            inputs,
            weights=parts.weights,
            values=parts.values,
            symbols=list(sizes.symbols.values()),
            constraints=sizes.constraints,
            input_tree=input_tree,
            output_tree=output_tree,
            source=label,
            notes=notes,
        )
    except ReadError as error:
        raise CaptureError(str(error)) from error
    _check_state_is_unshared(graph)
    if len(examples) != len(inputs):
        return graph
    pairs = zip(examples, graph.signature.inputs, strict=True)
    return dataclasses.replace(
        graph, example_inputs=tuple(as_pairs(e) for e, spec in pairs if spec.kind != "constant")
    )


def _check_state_is_unshared(graph: Graph) -> None:
    """Each weight gets memory of its own, so a write to one would not show in another that overlaps it."""
    spans = []
    for weight in graph.signature.weights:
        if (tensor := graph.weights.get(weight.name)) is not None and tensor.numel():
            last = sum(
                (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size(), weight))
    for start, end, weight in spans:
        for other_start, other_end, other in spans if weight.mutated else ():
            if other is not weight and start < other_end and other_start < end:
                raise CaptureError(
                    f"the model writes to {weight.name}, which shares memory with {other.name}"
                )
