"""Graphs that compute part of another, or show more of it. Sizes stay symbolic and weights stay weights."""

import dataclasses
import itertools
from collections.abc import Sequence

from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from .._base.signature import Output, Signature, TensorType, Tree
from . import stepping
from .graph import Graph


def source_groups(graph: Graph) -> list[list[fx.Node]]:
    """The primitives, in order, with one list for each node of the source."""
    calls = (node for node in graph.module.graph.nodes if node.op == "call_function")
    return [list(group) for _, group in itertools.groupby(calls, stepping.origin)]


def live_after(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """The tensors among `nodes` that the rest of their graph reads."""
    inside = set(nodes)
    return [n for n in nodes if isinstance(n.meta.get("type"), TensorType) and not inside.issuperset(n.users)]


def prefix(graph: Graph, nodes: Sequence[fx.Node]) -> Graph:
    """Returns `live_after(nodes)`. Each had a user already, so `nodes` fuse as they did among themselves."""
    signature, results = graph.signature, live_after(nodes)
    signature = dataclasses.replace(
        signature,
        inputs=tuple(dataclasses.replace(spec, mutated=False) for spec in signature.inputs),
        # A seed that is not state keeps the value that it is given.
        weights=tuple(
            dataclasses.replace(w, mutated=False, role="constant" if w.role == "seed" else w.role)
            for w in signature.weights
        ),
        outputs=(),
    )
    return _rebuilt(graph, _with_outputs(signature, results), stepping.ancestors(nodes), results)


def exposing(graph: Graph, extra: Sequence[fx.Node]) -> Graph:
    """The whole graph, with `extra` before its other results."""
    signature = _with_outputs(graph.signature, extra)
    return _rebuilt(graph, signature, set(graph.module.graph.nodes), [*extra, *stepping.results_of(graph)])


def _with_outputs(signature: Signature, first: Sequence[fx.Node]) -> Signature:
    outputs = (*(Output("tensor", node.meta["type"]) for node in first), *signature.outputs)
    return dataclasses.replace(
        signature, outputs=outputs, output_tree=Tree("tuple", (Tree(),) * len(outputs))
    )


def _rebuilt(graph: Graph, signature: Signature, kept: set[fx.Node], results: Sequence[fx.Node]) -> Graph:
    copy = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.module.graph.nodes:
        if node.op == "output":
            copy.output(tuple(copies[result] for result in results)).meta = dict(node.meta)
        elif node.op == "placeholder" or node in kept:
            copies[node] = copy.node_copy(node, copies.__getitem__)
    return dataclasses.replace(graph, signature=signature, module=_LazyGraphModule(graph.module, copy))
