"""Live PyTorch to a Graph, through `torch.export`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..._base.dtypes import spell_names
from ..._base.errors import CaptureError, ReadError
from ..._base.signature import Tree
from ..._decompose.build import build_graph
from ..._decompose.complex_numbers import as_pairs
from ..._graph import trees
from ..._graph.graph import Graph
from .call import Call
from .dynamic import trace_dynamically
from .exported import DynamicSizes, Unlifted, input_spec, unlift
from .failures import explaining
from .fingerprints import fingerprint
from .flat_model import PREFIX, Export, export, label_of
from .python_state import forgotten_state

_PASS_STATE = ", or pass it in and return it"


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
        with explaining("the exported program"):
            return from_program(model, "<exported program>")
    if not callable(model):
        raise CaptureError(
            f"expected a module, a function or an ExportedProgram, not a {type(model).__name__}"
        )
    if args is not None and not isinstance(args, list | tuple):
        raise CaptureError(
            f"the example arguments must be a tuple, such as (x,), not a {type(args).__name__}"
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise CaptureError(f"the keyword arguments must be a mapping, not a {type(kwargs).__name__}")
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    _check_traceable(model)
    with explaining(label_of(model)):
        return _from_call(model, args or (), kwargs or {}, dynamic_shapes)


def _check_traceable(model: Any) -> None:
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise CaptureError(f"{model.__name__} is a class\n  try: an instance of it, {model.__name__}(...)")
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError("a TorchScript module cannot be traced\n  try: the module that it was made from")
    for name, tensor in (
        [*model.named_parameters(), *model.named_buffers()] if isinstance(model, nn.Module) else ()
    ):
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(
                f"{name} belongs to a lazy layer, and has no shape yet\n  try: call the model once"
            )


def _from_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> Graph:
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args), kwargs)
    call = Call(model.forward if isinstance(model, nn.Module) else model, args, kwargs)
    dynamic = trace_dynamically(model, call, call.dynamic_dimensions(dynamic_shapes))
    exported, label = dynamic.exported, label_of(model)
    notes = list(dict.fromkeys(exported.findings.notes))
    assigned = exported.findings.assigned
    if suspects := assigned or exported.findings.iterators:
        try:
            twice = export(model, call, dynamic.leaves, dynamic.dimensions, calls=2)
        except CaptureError as error:
            raise forgotten_state(label, suspects, _PASS_STATE) from error
        if not _calls_are_alike(exported, twice):
            raise forgotten_state(label, suspects, _PASS_STATE)
    if assigned:
        notes.append(f"calls do not assign the model's {spell_names(assigned)}")
    parts = unlift(exported.program, label, PREFIX)
    _add_constant_placeholders(parts.graph, [value is not None for value in exported.traced])
    inputs = [input_spec(*leaf) for leaf in zip(call.names, dynamic.leaves, dynamic.shapes, strict=True)]
    output_tree = exported.findings.output_tree
    graph = _build(parts, inputs, dynamic.sizes, call.tree, output_tree, call.leaves, label, notes)
    dynamic.check(graph.signature)
    return graph


def _calls_are_alike(once: Export, twice: Export) -> bool:
    """Attributes that a call assigns may be caches or records, but not state that the next call uses."""
    count = sum(value is not None for value in once.traced)
    return fingerprint(once.program, earlier_inputs=0) == fingerprint(twice.program, earlier_inputs=count)


def _add_constant_placeholders(graph: fx.Graph, varying: Sequence[bool]) -> None:
    """Export saw only the leaves that vary, but the signature lists them all."""
    traced = iter(graph.find_nodes(op="placeholder"))
    with graph.inserting_before(None):
        start = graph.create_node("get_attr", "start")
    for index, varies in enumerate(varying):
        start.prepend(next(traced) if varies else graph.create_node("placeholder", f"constant {index}"))
    graph.erase_node(start)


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
