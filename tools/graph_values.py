"""Inputs and weights for a graph that a command has read: its own examples, or made-up ones."""

import argparse
import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._base import dtypes
from .._base.errors import CallError, UsageError
from .._graph.ranges import checked_names, narrowing_samples, samples
from .._runtime.sampling import RandomWeights
from . import terminal
from .values import given_inputs, inputs, seed, varying

if TYPE_CHECKING:
    from .._graph.graph import Graph
    from .._runtime.program import Sample

_WORKABLE: "weakref.WeakKeyDictionary[Graph, Sequence[Sample]]" = weakref.WeakKeyDictionary()


def inputs_for_graph(arguments: argparse.Namespace, graph: "Graph", call: int = 0) -> list[Any]:
    """For commands that need no inputs to be useful: the model's own examples, or else made-up ones."""
    from .._diagnose.against_eager import copy_mutated

    if _uses_examples(arguments, graph, call):
        return copy_mutated(graph.signature, graph.example_inputs or ())
    return _made_up_inputs(arguments, graph, _workable_samples(arguments, graph), call)


def weights_for_graph(arguments: argparse.Namespace, graph: "Graph") -> RandomWeights:
    """Made-up values for the weights that `graph` lacks. A --weights file must be complete unless asked."""
    from .._runtime.weights import require

    missing = _missing_weights(graph)
    if arguments.weights and not arguments.random_inputs:
        require(missing)
    if missing:
        terminal.note(f"note: using random values for {terminal.counted(len(missing), 'weight')}")
    hints = _workable_samples(arguments, graph) if missing else samples(graph)
    return RandomWeights(graph.signature, hints, missing, seed(arguments))


def _uses_examples(arguments: argparse.Namespace, graph: "Graph", call: int) -> bool:
    asked = arguments.input or arguments.random_inputs or arguments.size
    return graph.example_inputs is not None and not asked and call == 0


def _made_up_inputs(
    arguments: argparse.Namespace, graph: "Graph", hints: Sequence["Sample"], call: int = 0
) -> list[Any]:
    make_up = arguments.random_inputs or not arguments.input
    return inputs(arguments, graph.signature, hints, make_up=make_up, call=call)


def _missing_weights(graph: "Graph") -> list[str]:
    from .._runtime.weights import WeightSet

    return WeightSet({w.name: w for w in graph.signature.weights}).filled_from(graph.weights).missing


def _workable_samples(arguments: argparse.Namespace, graph: "Graph") -> Sequence["Sample"]:
    """The widest way of making up values whose indices and checked operands eager accepts."""
    from .._diagnose.against_eager import run_reference

    if graph not in _WORKABLE:
        _WORKABLE[graph], *narrower = narrowing_samples(graph)
        for hints in (_WORKABLE[graph], *narrower) if narrower else ():
            weights = RandomWeights(graph.signature, hints, _missing_weights(graph), seed(arguments))
            with contextlib.suppress(CallError):
                run_reference(graph, _made_up_inputs(arguments, graph, hints), weights)
                _WORKABLE[graph] = hints
                break
    return _WORKABLE[graph]


@contextlib.contextmanager
def saying_what_was_made_up(arguments: argparse.Namespace, graph: "Graph", call: int) -> Iterator[None]:
    """A call that is refused for values that the user never gave is no fault of the graph."""
    try:
        yield
    except CallError as error:
        given = given_inputs(arguments.input, graph.signature)
        specs = [] if _uses_examples(arguments, graph, call) else varying(graph.signature)
        made_up = {*(spec.name for spec in specs if spec.name not in given), *_missing_weights(graph)}
        if not (suspects := [name for name in checked_names(graph) if name in made_up]):
            raise
        raise UsageError(
            f"the values that were made up for {dtypes.spell_names(suspects)} do not suit the graph: {error}"
            "\n  try: give real ones with --input or --weights"
        ) from error
