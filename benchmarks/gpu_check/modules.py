"""An entry that is a module with its graph: how it is checked, and what its peers run."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import fxkiln
from fxkiln._diagnose import against_eager
from fxkiln._diagnose.bench.subject import Subject, Workload
from fxkiln._diagnose.bench.timing import Contestant
from fxkiln._diagnose.compare import Comparison, Update, compare, compare_updates
from fxkiln._graph.eager import Reference
from fxkiln._runtime import trees
from fxkiln._runtime.program import CompiledProgram
from fxkiln._runtime.sampling import RandomWeights, example_symbols, random_inputs
from fxkiln._runtime.tensors import as_array

from . import graphs, routes, trials
from .narrow_layers import TOLERANCES
from .processes import Outcome

# Seeds of the calls after the first, whose seed is 0. A replayed graph must take other values, and then
# give the first call's results again.
_SEEDS = (1, 0)
_OTHER_SIZES = (2, 3, 2, 0)


class ModuleEntry:
    """`stem` names the graph's file, and `module` the compiled one if that is not beside it."""

    def __init__(
        self, stem: Path, device: str, module: Path | None = None, threads: int | None = None
    ) -> None:
        path = module or stem.with_suffix(".vmfb")
        self.graph = graphs.loads(stem.with_suffix(".graph").read_bytes())
        self.signature = signature = self.graph.signature
        self._specs = [spec for spec in signature.inputs if spec.kind != "constant"]
        self._samples = CompiledProgram.read(path).manifest.samples["main"]
        drawn = [w.name for w in signature.weights if w.name not in self.graph.weights and w.role != "seed"]
        self.weights = {**self.graph.weights, **RandomWeights(signature, self._samples, drawn)}
        self.module = fxkiln.load(path, device=device, weights=self.weights, threads=threads)
        narrowed = [TOLERANCES[layer.precision] for layer in self.module.report.narrowed]
        self.tolerance = max([against_eager.tolerance_for(self.graph), *narrowed])
        # Every call and its reference then draw the same numbers.
        self._random_state = {name: self.module.get_state()[name] for name in against_eager.seeds(signature)}
        self.weights |= self._random_state
        self.inputs, self.reference = functools.cache(self._inputs), functools.cache(self._reference)
        self.seconds = 0.0
        # Whether later calls give the bits of the first. Atomic sums of floats need not.
        self.repeats_exactly = True

    def _inputs(self, seed: int) -> list[Any]:
        """Beyond `_SEEDS`, sizes that are free differ too."""
        examples = example_symbols(self.signature)
        symbols = None if seed in _SEEDS else {name: size * seed + 3 for name, size in examples.items()}
        return random_inputs(self.signature, self._samples, symbols=symbols, seed=seed)

    def _reference(self, seed: int) -> Reference:
        # The same draws need fxkiln's rules, which import only under the release of PyTorch that it pins.
        run = against_eager.run_reference if self._random_state else fxkiln.Graph.reference
        return run(self.graph, self.inputs(seed), self.weights)

    def _placed(self, seed: int, place: routes.Place) -> list[Any]:
        pairs = zip(self._specs, self.inputs(seed), strict=True)
        return [place(value) if spec.type and (spec.used or spec.mutated) else value for spec, value in pairs]

    def call(self, seed: int, place: routes.Place = routes.on_host) -> Reference:
        """One call from the initial state. Its results stay where the module left them."""
        self.module.reset_state()
        self.module.set_state(self._random_state)
        inputs = self._placed(seed, place)
        start = time.perf_counter()
        results = self.module(*trees.arguments(self.signature, inputs))
        self.seconds = time.perf_counter() - start
        outputs = trees.flatten(self.signature.output_tree, results)
        state: dict[str, Any] = self.module.get_state()
        if any(torch.is_tensor(value) and value.is_cuda for value in inputs):
            tensors = [value for value in outputs if hasattr(value, "dtype")]
            assert all(torch.is_tensor(t) and t.is_cuda for t in tensors), "a result is not torch's on CUDA"
        return Reference(outputs, inputs, state)

    def compared(self, seed: int, got: Reference) -> list[Comparison]:
        want = self.reference(seed)
        updates = against_eager.input_updates(self.signature, self.inputs(seed), got.inputs, want.inputs)
        for name, state in want.weights.items():
            if name not in self._random_state:
                updates[f"update of {name}"] = Update(as_array(self.weights[name]), got.weights[name], state)
        outputs = against_eager.compare_outputs(self.signature, got.outputs, want.outputs, self.tolerance)
        return outputs + compare_updates(updates, self.tolerance)

    def first_call(self) -> list[Comparison]:
        self._first = self.call(0)
        return self.compared(0, self._first)

    def later_calls(self, route: routes.Route, seeds: Sequence[int] = _SEEDS) -> list[Comparison]:
        """Compares only after the last call, which must not have changed an earlier result."""
        calls = route.run(lambda: [self.call(seed, route.place) for seed in seeds])
        pairs = [(0, self._first), *zip(seeds, calls, strict=True)]
        self.repeats_exactly &= all(map(_same_bits, self._first.outputs, calls[-1].outputs))
        return [each for pair in pairs for each in self.compared(*pair)]

    def check(self, is_large: bool) -> Iterator[Outcome]:
        more = {}
        if self.signature.symbols and not is_large:
            more["other sizes"] = lambda: self.later_calls(routes.Route(routes.on_host), _OTHER_SIZES)
        yield from trials.check(self, more)
        if self.seconds <= trials.SLOW_SECONDS:
            yield {"repeats_exactly": self.repeats_exactly}

    def contestant(self, by_dlpack: bool = False) -> Contestant:
        arguments = trees.arguments(self.signature, self._placed(0, routes.resident(self.module, by_dlpack)))
        return Contestant(lambda: self.module(*arguments))

    def subject(self, place: str = "cpu") -> Subject:
        graph = dataclasses.replace(self.graph, original=graphs.moved_to(self.graph.original, place))
        return Subject(Workload(graph, self.inputs(0), self.weights), widen=False).to(place)

    def peer(self, place: str, prepare: Callable[[Any], Any]) -> tuple[Callable[[], Any], list[Comparison]]:
        """A call of the graph by torch, and how the results of its first call compare with the reference."""
        subject = self.subject(place)
        model, tensors = prepare(subject), [tensor.to(place) for tensor in subject.fresh_inputs()]
        # Not marked as static addresses: with freezing, Dynamo would fold them in as constants.
        call = torch.no_grad()(lambda: model(*tensors))
        return call, self.peer_compared(call())

    def peer_compared(self, results: Sequence[Any]) -> list[Comparison]:
        if self._random_state:
            return []  # A peer draws other numbers.
        kinds = [output.type for output in self.signature.outputs]
        wanted = [
            (want, kind.dtype) for want, kind in zip(self.reference(0).outputs, kinds, strict=True) if kind
        ]
        return [
            compare(f"output {n}", results[n], want, self.tolerance, dtype)
            for n, (want, dtype) in enumerate(wanted)
        ]


def _same_bits(first: Any, second: Any) -> bool:
    if not hasattr(first, "dtype"):
        return bool(first == second)
    return as_array(first).tobytes() == as_array(second).tobytes()
