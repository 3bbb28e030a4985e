"""A straight-line program with the values of its inputs, from which any set of operations can be cut."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from ...._base.signature import Symbol, TensorType
from ...._base.sizes import evaluate
from ...._graph import stepping
from ...._graph.eager import symbol_values
from ...._graph.graph import Graph
from ...._graph.nodes import REAL, SIZE
from ...._graph.specs import dtype_name

aten = torch.ops.aten


@dataclass(eq=False)
class Case:
    """The graph's placeholders are tensors. `meta["role"]` makes each an "input", "weight" or "literal".

    A node that gives one tensor has `meta["type"]`. Its sizes are expressions if there are `symbols`.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    values: dict[fx.Node, Tensor] = field(default_factory=dict)
    symbols: tuple[Symbol, ...] = ()

    @staticmethod
    def from_source(graph: Graph, values: Sequence[Any]) -> "Case":
        """The source's own operations, at the sizes of `values`."""
        case = Case()
        copies = case._add_operands(graph, graph.original, values)
        for node in graph.original.graph.nodes:
            if node not in copies:
                copies[node] = case.graph.node_copy(node, copies.__getitem__)
        known = {
            copies[n]: v
            for n, v in stepping.bound(graph.original, stepping.fresh(graph, values)).items()
            if isinstance(copies[n], fx.Node)
        }
        for node, value in stepping.walk(case.graph.nodes, known, case._call):
            if isinstance(value, Tensor):
                node.meta["type"] = _type_of(value)
        return case._without_unread_operands()

    @staticmethod
    def from_primitives(graph: Graph, values: Sequence[Any] | None) -> "Case":
        """Keeps sizes symbolic. Without `values`, it can be written but not run or cut."""
        case, signature = Case(), graph.signature
        examples = {symbol.name: symbol.example for symbol in signature.symbols}
        if values is not None:
            examples |= symbol_values(signature, values[: len(values) - len(signature.weights)])
        case.symbols = tuple(
            Symbol(s.name, s.minimum, s.maximum, examples[s.name]) for s in signature.symbols
        )
        placeholders = graph.module.graph.find_nodes(op="placeholder")
        copies = case._add_operands(graph, graph.module, values or [None] * len(placeholders))
        for node in graph.module.graph.nodes:
            if node.op == "call_function":
                copies[node] = case._add_primitive(node, copies)
        results = [copies[result] for result in stepping.results_of(graph)]
        written = [
            copies[n] for n, flag in zip(placeholders, stepping.mutated_flags(graph), strict=True) if flag
        ]
        outputs = results[: len(results) - len(written)]
        # Any result may be a view of something that is about to be overwritten.
        saved = (
            [case._add_like(result, aten.clone.default, result) for result in results] if written else results
        )
        for target, update in zip(written, saved[len(outputs) :], strict=True):
            case._add_like(update, aten.copy_.default, target, update)
        case.graph.output(tuple(saved[: len(outputs)]))
        return case._without_unread_operands()

    def _without_unread_operands(self) -> "Case":
        for node in [node for node in self.values if not node.users]:
            del self.values[node]
            self.graph.erase_node(node)
        return self

    def _add_operands(
        self, graph: Graph, module: fx.GraphModule, values: Sequence[Any]
    ) -> dict[fx.Node, Any]:
        copies: dict[fx.Node, Any] = {}
        input_count = len(values) - len(graph.signature.weights)
        for position, (node, value) in enumerate(stepping.bound(module, values).items()):
            role = "input" if position < input_count else "weight" if position < len(values) else "literal"
            is_tensor = isinstance(value, Tensor) or "type" in node.meta
            copies[node] = self._add_placeholder(node, value, role) if is_tensor else value
        return copies

    def _add_placeholder(self, like: fx.Node, value: Tensor, role: str, whole: bool = True) -> fx.Node:
        node = self.graph.create_node("placeholder", like.name, name=like.name)
        declared = like.meta.get("type") if whole else None
        node.meta = {"fxkiln": stepping.origin(like), "role": role, "type": declared or _type_of(value)}
        self.values[node] = value
        return node

    def _add_like(self, like: fx.Node, target: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta = {"fxkiln": stepping.origin(like), "type": like.meta["type"]}
        return node

    def _add_primitive(self, node: fx.Node, copies: dict[fx.Node, Any]) -> fx.Node:
        """Primitives treat tensors as values, and eager does not."""
        if node.target is aten.as_strided.default:
            operand = node.all_input_nodes[0]
            copies = copies | {operand: self._add_like(copies[operand], aten.clone.default, copies[operand])}
        copy = self.graph.node_copy(node, copies.__getitem__)
        if copy.target in (aten.view.default, aten._unsafe_view.default):
            copy.target = aten.reshape.default
        return copy

    @cached_property
    def operations(self) -> list[fx.Node]:
        """The calls that can be kept or cut. Sizes, and the parts of a result, go along with them."""
        return [node for node in self.graph.nodes if stepping.is_call(node) and not _is_attached(node)]

    @property
    def results(self) -> list[fx.Node]:
        return self.graph.output_node().all_input_nodes

    def with_role(self, role: str) -> list[fx.Node]:
        return [node for node in self.values if node.meta["role"] == role]

    def producers(self, operation: fx.Node) -> list[fx.Node]:
        """The operations whose results `operation` reads."""
        found = map(_owner, operation.all_input_nodes)
        return [node for node in found if stepping.is_call(node) and not _is_attached(node)]

    def keeping(
        self, operations: Collection[fx.Node], *, exposed: bool = True, weights: bool = True
    ) -> "Case":
        """What the other operations computed becomes inputs or, if it came from weights alone, weights.

        If `exposed`, values that something else read are returned, so they still have another user.
        """
        chosen = set(operations)
        kept = [n for n in self.graph.nodes if stepping.is_call(n) and (_owner(n) in chosen or is_size(n))]
        inside, roles = set(kept), self._roles()
        cut = Case(symbols=self.symbols)
        copies: dict[fx.Node, Any] = {}
        for node, value in self._operands_of(kept).items():
            role = "input" if roles[node] == "weight" and not weights else roles[node]
            copies[node] = stepping.map_tensors(
                lambda t, n=node, r=role, v=value: cut._add_placeholder(n, t, r, t is v),  # type: ignore[misc]
                value,
            )
        for node in kept:
            copies[node] = cut.graph.node_copy(node, copies.__getitem__)

        def is_result(node: fx.Node) -> bool:
            is_read_outside, is_read_inside = (
                any((u in inside) == w for u in node.users) for w in (False, True)
            )
            is_tensor = isinstance(node.meta.get("type"), TensorType)
            return is_tensor and (not is_read_inside or (exposed and is_read_outside))

        cut.graph.output(tuple(copies[node] for node in kept if is_result(node)))
        for node in kept:
            if is_size(node) and not copies[node].users:
                cut.graph.erase_node(copies[node])
        return cut

    def _roles(self) -> dict[fx.Node, str]:
        roles: dict[fx.Node, str] = {}
        for node in self.graph.nodes:
            sources = {"input" if is_size(n) else roles[n] for n in node.all_input_nodes}
            derived = "weight" if "weight" in sources and "input" not in sources else "input"
            roles[node] = node.meta.get("role", derived)
        return roles

    def _operands_of(self, kept: Sequence[fx.Node]) -> dict[fx.Node, Any]:
        """What `kept` read from the rest of the graph, each as it is when it is first read."""
        inside = set(kept)
        wanted = {operand: None for node in kept for operand in node.all_input_nodes if operand not in inside}
        if not any(map(stepping.writes_in_place, self.operations)):
            needed = stepping.ancestors(wanted)
            computed = stepping.walk((n for n in self.graph.nodes if n in needed), self.values, self._call)
            found = self.values | {node: _snapshot(value) for node, value in computed if node in wanted}
            return {node: found[node] for node in wanted}

        found = {}
        live = _snapshot(self.values)

        def visit(node: fx.Node, args: Any, kwargs: Any) -> Any:
            for operand in node.all_input_nodes if node in inside else ():
                if operand in wanted and operand not in found:
                    found[operand] = _snapshot(live.pop(operand))
            return self._call(node, args, kwargs)

        for node, value in stepping.walk(self.graph.nodes, dict(live), visit):
            if len(found) == len(wanted):
                break
            if node in wanted:
                live[node] = value
        return found

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if is_size(node):
            value = evaluate(args[0], {symbol.name: symbol.example for symbol in self.symbols})
            return float(value) if node.target is REAL else value
        with stepping.Declared():
            return stepping.call(node, args, kwargs)


def is_size(node: fx.Node) -> bool:
    return node.target in (SIZE, REAL)


def _is_attached(node: fx.Node) -> bool:
    return is_size(node) or _owner(node) is not node


def _owner(node: fx.Node) -> fx.Node:
    whole = node.args[0] if node.target is operator.getitem else None
    is_part = isinstance(whole, fx.Node) and not isinstance(whole.meta.get("type"), TensorType)
    return _owner(whole) if is_part and isinstance(whole, fx.Node) else node


def _type_of(value: Tensor) -> TensorType:
    return TensorType(dtype_name(value.dtype), tuple(value.shape))


def _snapshot(value: Any) -> Any:
    return stepping.map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), value)
