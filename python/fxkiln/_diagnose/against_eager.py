"""Calls a module and its graph's eager reference on the same values, and compares all that they change."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._base.errors import CallError
from .._base.progress import announce
from .._base.signature import Signature
from .._runtime import trees
from .._runtime.module import Module
from .._runtime.tensors import as_array, is_torch
from .compare import (
    NARROWED_TOLERANCES,
    SINGLE_F32_OP_TOLERANCE,
    TOLERANCES,
    Comparison,
    Update,
    compare,
    compare_updates,
    loss,
)

if TYPE_CHECKING:
    from .._graph.eager import Reference
    from .._graph.graph import Graph


def tolerance_for(graph: "Graph", precision: str | None = None) -> float:
    """Set by `precision`, or else by the narrowest float that the graph computes in."""
    if precision is not None:
        return NARROWED_TOLERANCES[precision]
    used = {getattr(node.meta.get("type"), "dtype", None) for node in graph.module.graph.nodes}
    tolerance = max((TOLERANCES[dtype] for dtype in TOLERANCES if dtype in used), default=TOLERANCES["f32"])
    calls = sum(node.op.startswith("call") for node in graph.original.graph.nodes)
    return SINGLE_F32_OP_TOLERANCE if tolerance == TOLERANCES["f32"] and calls <= 1 else tolerance


def seeds(signature: Signature) -> list[str]:
    """The names of the random state, which only a graph that draws random numbers has."""
    return [weight.name for weight in signature.weights if weight.role == "seed"]


def copy_mutated(signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    specs = [spec for spec in signature.inputs if spec.kind != "constant"]
    return [
        (value.detach().clone() if is_torch(value) else np.array(value)) if spec.mutated else value
        for spec, value in zip(specs, inputs, strict=True)
    ]


def run_reference(
    graph: "Graph", inputs: Sequence[Any], weights: Mapping[str, Any] | None = None
) -> "Reference":
    """Random operations give what they give in a module whose random state is that in `weights`."""
    from .._decompose.replay import with_same_draws

    announce("run eager")
    try:
        return dataclasses.replace(graph, original=with_same_draws(graph)).reference(inputs, weights)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
        raise CallError(
            f"eager PyTorch refuses these inputs: {str(error).strip().splitlines()[0]}"
        ) from error


def compare_outputs(
    signature: Signature, got: Sequence[Any], want: Sequence[Any], tolerance: float
) -> list[Comparison]:
    return [
        compare(f"output {position}", mine, theirs, tolerance, spec.type.dtype if spec.type else None)
        for position, (spec, mine, theirs) in enumerate(zip(signature.outputs, got, want, strict=True))
        if spec.kind != "constant"
    ]


def input_updates(
    signature: Signature, old: Sequence[Any], got: Sequence[Any], want: Sequence[Any]
) -> dict[str, Update]:
    specs = [spec for spec in signature.inputs if spec.kind != "constant"]
    return {
        f"update of {spec.name}": Update(*values)
        for spec, *values in zip(specs, old, got, want, strict=True)
        if spec.mutated
    }


class EagerCheck:
    """Checks calls of a freshly loaded `module`. `weights` are those that `graph` does not hold."""

    def __init__(
        self,
        graph: "Graph",
        module: Module,
        weights: Mapping[str, Any] | None = None,
        *,
        entry_point: str = "main",
        tolerance: float | None = None,
    ) -> None:
        self.graph = graph
        self.tolerance = tolerance_for(graph) if tolerance is None else tolerance
        # Both are those of the latest call.
        self.result: Any = None
        self.reference: Reference | None = None
        self._module = module
        self._function: Callable[..., Any] = module[entry_point]
        self._state: dict[str, Any] = {}
        self._weights = ChainMap(self._state, weights or {}, graph.weights)  # type: ignore[arg-type]

    @property
    def loss(self) -> float:
        """Of the latest call's results."""
        assert self.reference is not None
        outputs = trees.flatten(self.graph.signature.output_tree, self.result)
        return loss(zip(outputs, self.reference.outputs, strict=True))

    def __call__(self, inputs: Sequence[Any]) -> list[Comparison]:
        """`inputs` are flat, without constants, and are updated in place as the graph says."""
        signature = self.graph.signature
        old = copy_mutated(signature, inputs)
        if random_state := seeds(signature):
            state = self._module.get_state()
            self._state.update({name: state[name] for name in random_state})
        announce("run")
        self.result = self._function(*trees.arguments(signature, inputs))
        outputs = trees.flatten(signature.output_tree, self.result)
        state = self._module.get_state()
        reference = self.reference = run_reference(self.graph, old, self._weights)

        updates = input_updates(signature, old, inputs, reference.inputs)
        for name, want in reference.weights.items():
            if name not in random_state:
                updates[f"update of {name}"] = Update(as_array(self._weights[name]), state[name], want)
        comparisons = compare_outputs(signature, outputs, reference.outputs, self.tolerance)
        comparisons += compare_updates(updates, self.tolerance)
        # The next call starts from the module's state, so that rounding does not build up.
        self._state.update(state)
        return comparisons
