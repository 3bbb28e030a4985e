"""Compiles variants of a graph, and judges what they compute from one set of values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from .._compiler import driver
from .._graph import stepping
from .._graph.graph import Graph
from .._graph.specs import DTYPES
from .._graph.widening import Widened, can_widen
from .._runtime import trees
from .._runtime.module import Module
from .._stages import Compiled, resolve_target
from . import against_eager
from .compare import Comparison, Update, compare, compare_updates


@dataclass
class TrialCompiler:
    """How the user asked for the graph to be compiled and run. `options` are those of `Graph.lower`."""

    options: Mapping[str, Any] = field(default_factory=dict)
    iree_flags: Sequence[str] = ()
    device: str | None = None
    threads: int | None = None
    compiles: int = 0

    @property
    def optional_passes(self) -> list[str]:
        names = driver.optional_passes(resolve_target(self.options.get("target", "cpu")))
        return [name for name in names if name not in self.options.get("skip", ())]

    def compile(self, graph: Graph, values: Sequence[Any], skip: Sequence[str] = ()) -> Compiled:
        """`values` has one for each placeholder of the graph."""
        self.compiles += 1
        options = {**self.options, "skip": (*self.options.get("skip", ()), *skip)}
        loaded = dataclasses.replace(graph, weights=split(graph, values)[1])
        return loaded.lower(**options).compile(iree_flags=self.iree_flags)

    def load(self, compiled: Compiled) -> Module:
        return compiled.load(device=self.device, threads=self.threads)

    def run(self, graph: Graph, values: Sequence[Any], skip: Sequence[str] = ()) -> list[Tensor]:
        return call(self.load(self.compile(graph, values, skip)), graph, values)


def call(module: Module, graph: Graph, values: Sequence[Any]) -> list[Tensor]:
    """One value for each result of `graph.module`."""
    signature, (inputs, weights) = graph.signature, split(graph, stepping.fresh(graph, values))
    module.set_state({name: weights[name] for name in against_eager.seeds(signature)})
    outputs = trees.flatten(signature.output_tree, module(*trees.arguments(signature, inputs)))
    return _results(graph, outputs, inputs, module.get_state())


def split(graph: Graph, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The values of the placeholders, as inputs and as weights by name."""
    weights = graph.signature.weights
    count = len(values) - len(weights)
    return list(values[:count]), {w.name: value for w, value in zip(weights, values[count:], strict=True)}


def _results(graph: Graph, outputs: Any, inputs: Sequence[Any], state: Mapping[str, Any]) -> list[Tensor]:
    signature = graph.signature
    found = [value for value, spec in zip(outputs, signature.outputs, strict=True) if spec.kind == "tensor"]
    found += [value for value, flag in zip(inputs, stepping.mutated_flags(graph), strict=False) if flag]
    found += [state[weight.name] for weight in signature.weights if weight.mutated]
    return [stepping.shared_tensor(value) for value in found]


class Judge:
    """Holds eager's results for `values`, one for each placeholder, and compares others as `check` does."""

    def __init__(self, graph: Graph, values: Sequence[Any], tolerance: float) -> None:
        self.graph, self.values, self.tolerance = graph, values, tolerance
        reference = against_eager.run_reference(graph, *split(graph, values))
        self._want = _results(graph, reference.outputs, reference.inputs, reference.weights)
        self._old = [v for v, flag in zip(values, stepping.mutated_flags(graph), strict=True) if flag]
        self._dtypes = [node.meta["type"].dtype for node in stepping.results_of(graph)]

    def __call__(self, results: Sequence[Tensor]) -> list[Comparison]:
        count = len(self._want) - len(self._old)
        outputs = zip(results[:count], self._want, self._dtypes, strict=False)
        updates = zip(self._old, results[count:], self._want[count:], strict=True)
        return [
            *(compare("output", got, want, self.tolerance, dtype) for got, want, dtype in outputs),
            *compare_updates({str(n): Update(*each) for n, each in enumerate(updates)}, self.tolerance),
        ]

    def fails(self, results: Sequence[Tensor]) -> bool:
        return not all(each.ok for each in self(results))

    def evaluate(
        self, wanted: Sequence[fx.Node], given: Mapping[fx.Node, Any] | None = None, *, wide: bool = True
    ) -> list[Tensor]:
        """Eager's values of primitives, with those `given` taken on trust. `wide` computes halves in f32."""
        run = stepping.primitive_caller(self.graph, self.values)
        visit = stepping.in_mode(
            Widened() if wide and can_widen(self.graph.module) else stepping.Declared(), run
        )
        known = stepping.bound(self.graph.module, self.values) | dict(given or {})
        needed, asked = stepping.ancestors(wanted, stop=known), set(wanted)
        nodes = [node for node in self.graph.module.graph.nodes if node in needed]
        found = known | {node: v for node, v in stepping.walk(nodes, known, visit) if node in asked}
        return [found[node] for node in wanted]

    def finish_in_eager(
        self, given: Mapping[fx.Node, Any] | None = None, *, wide: bool = True
    ) -> list[Tensor]:
        """The graph's results, in their declared dtypes."""
        results = self.evaluate(stepping.results_of(self.graph), given, wide=wide)
        return [value.to(DTYPES[dtype]) for value, dtype in zip(results, self._dtypes, strict=True)]


def first_true(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """Bisects: `holds` is taken to be false at `low` and true at `high`, and is asked about neither."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
