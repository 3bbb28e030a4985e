"""Keeps chosen nodes of a half-precision graph in f32.

A kept node computes in f32 and is not rounded, nor are views of it, and the graph returns them as f32.
Any other node that reads one computes in f32 too, and rounds its own result to the declared dtype.
"""

import dataclasses
import difflib
import fnmatch
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from .._base.dtypes import HALVES
from .._base.errors import UsageError
from .._base.primitives import SYMBOLIC, VIEWS
from .._base.signature import TensorType
from . import control, stepping
from .graph import Graph
from .specs import DTYPES, Origin
from .variants import source_groups
from .widening import widened


def keep_in_f32(graphs: dict[str, Graph], patterns: str | Sequence[str]) -> dict[str, Graph]:
    """`patterns` are names of the sources' nodes, and may hold the wildcards of file names."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Sequence) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"keep_f32 must be a list of the names of nodes, got {patterns!r}")
    names = {name for graph in graphs.values() for name in stepping.source_operations(graph)}
    chosen: set[str] = set()
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            close = difflib.get_close_matches(pattern, sorted(names))
            advice = f"; the nearest names are {', '.join(close)}" if close else ""
            raise UsageError(
                f"cannot keep {pattern!r} in f32: no node that is computed has that name{advice}"
            )
        chosen.update(matches)
    return {name: _Widening(graph, chosen).result() for name, graph in graphs.items()}


def _is_half(node: fx.Node) -> bool:
    return getattr(node.meta.get("type"), "dtype", None) in HALVES


def _is_of_control(node: fx.Node) -> bool:
    """A branch or a loop keeps the types of its body."""
    return control.is_control(node.all_input_nodes[0] if node.target is operator.getitem else node)


def _as_f32(declared: Any) -> Any:
    if isinstance(declared, tuple):
        return tuple(map(_as_f32, declared))
    return TensorType("f32", declared.shape) if declared.dtype in HALVES else declared


class _Widening:
    def __init__(self, graph: Graph, chosen: set[str]) -> None:
        self._graph, self._copy = graph, fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._kept: set[fx.Node] = set()
        # Naming one result of an operation names the operation.
        for name, node in stepping.source_operations(graph).items():
            if name in chosen and node.target is operator.getitem:
                chosen = chosen | {stepping.origin(node.all_input_nodes[0]).node}
        for node in graph.module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._copies[node] = self._copy.node_copy(node)
        for group in source_groups(graph):
            self._add(group, stepping.origin(group[0]).node in chosen)

    def _cast(self, value: fx.Node, dtype: str, origin: Origin) -> fx.Node:
        if value.meta["type"].dtype == dtype:
            return value
        cast = self._copy.call_function(torch.ops.prims.convert_element_type.default, (value, DTYPES[dtype]))
        cast.meta = {"fxkiln": origin, "type": TensorType(dtype, value.meta["type"].shape)}
        return cast

    def _declared(self, node: fx.Node, origin: Origin) -> fx.Node:
        copy = self._copies[node]
        return self._cast(copy, node.meta["type"].dtype, origin) if _is_half(node) else copy

    def _add(self, group: list[fx.Node], is_chosen: bool) -> None:
        origin = stepping.origin(group[0])
        widens = is_chosen or any(operand in self._kept for node in group for operand in node.all_input_nodes)

        def wide(node: fx.Node) -> fx.Node:
            return self._cast(self._copies[node], "f32", origin) if _is_half(node) else self._copies[node]

        for node in group:
            if not widens or node.target is torch.ops.aten.view.dtype or _is_of_control(node):
                self._copies[node] = self._copy.node_copy(node, lambda n: self._declared(n, origin))
                continue
            copy = self._copies[node] = self._copy.node_copy(node, wide)
            copy.args, copy.kwargs = widened((copy.args, copy.kwargs))
            if "type" in copy.meta:
                copy.meta["type"] = _as_f32(copy.meta["type"])
        if not widens:
            return
        if is_chosen or all(str(node.target) in VIEWS | SYMBOLIC for node in group):
            self._kept.update(filter(_is_half, group))
            return
        for node in group:
            if not set(group).issuperset(node.users):
                self._copies[node] = self._declared(node, origin)

    def result(self) -> Graph:
        graph, old = self._graph, iter(stepping.results_of(self._graph))
        outputs, results = list(graph.signature.outputs), []
        for position, output in enumerate(outputs):
            if output.kind == "tensor":
                node = next(old)
                is_free = output.alias is None
                results.append(self._copies[node] if is_free else self._declared(node, stepping.origin(node)))
                outputs[position] = dataclasses.replace(output, type=results[-1].meta["type"])
        results += [self._declared(update, stepping.origin(update)) for update in old]
        self._copy.output(tuple(results)).meta = dict(graph.module.graph.output_node().meta)
        signature = dataclasses.replace(graph.signature, outputs=tuple(outputs))
        return dataclasses.replace(
            graph, signature=signature, module=_LazyGraphModule(graph.module, self._copy)
        )
