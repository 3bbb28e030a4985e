"""Cuts a graph at its control nodes, into functions that have none and directors that call them.

A node goes into the last function that can hold it, where it can fuse with its readers. Views, and what
depends on weights alone, are repeated in each function that needs them, so a weight is still packed at load.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from .._base.signature import Size, TensorType
from .._base.sizes import symbols_in
from .._graph import control
from .._graph.nodes import REAL, SIZE

aten = torch.ops.aten

_FREE = {
    *(aten.view.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int),
    *(aten.squeeze.dims, aten.unsqueeze.default, aten.flip.default, aten.unfold.default),
    *(aten.full.default, torch.ops.prims.iota.default, SIZE, REAL),
}


@dataclass(eq=False)
class Value:
    """A tensor that a director holds."""

    type: TensorType


@dataclass
class Step:
    """An operation of a director, as `passes/lowering/control.py` reads it."""

    name: str
    origin: fx.Node
    operands: Sequence[Value]
    results: Sequence[Value] = ()
    functions: Sequence[str] = ()
    sizes: Sequence[Size] = ()


@dataclass
class Function:
    """It takes `sizes`, `parameters` and `weights`, and gives `results`, then the new values of `updates`."""

    name: str
    parameters: list[fx.Node]
    sizes: list[str] = field(default_factory=list)
    weights: list[fx.Node] = field(default_factory=list)
    nodes: list[fx.Node] = field(default_factory=list)
    results: list[fx.Node] = field(default_factory=list)
    updates: dict[fx.Node, fx.Node] = field(default_factory=dict)
    # A director has these in place of the nodes, the results and the updates.
    arguments: list[Value] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    returned: list[Value] = field(default_factory=list)


def _types(node: fx.Node) -> tuple[TensorType, ...]:
    types = node.meta.get("type", ())
    return types if isinstance(types, tuple) else (types,)


def _symbols(nodes: Iterable[fx.Node]) -> dict[str, None]:
    sizes: list[Any] = []
    for node in nodes:
        sizes += (
            node.args if node.target in (SIZE, REAL) else [s for each in _types(node) for s in each.shape]
        )
    return dict.fromkeys(name for size in sizes for name in symbols_in(size))


def _count(node: fx.Node) -> Any:
    return node.args[0].args[0] if isinstance(node.args[0], fx.Node) else node.args[0]


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def _guards(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    return [node for node in nodes if node.target is aten._assert_async.msg]


def _results(graph: fx.Graph) -> list[fx.Node]:
    results: Any = graph.output_node().args[0]
    return list(results)


class Outline:
    """`functions` has each callee before its director."""

    def __init__(self, graph: fx.Graph, weights: Sequence[fx.Node], state: Iterable[fx.Node]) -> None:
        self.functions: list[Function] = []
        self._weights = set(weights)
        self._order = {node: place for place, node in enumerate(control.all_nodes(graph))}
        # For a placeholder of a body, the node outside that it stands for in every run.
        self._outer: dict[fx.Node, fx.Node] = {}
        for node in reversed([node for node in self._order if control.bodies_of(node)]):
            given, carried = control.given_to_bodies(node), len(_types(node)) * (node.target is control.loop)
            for body in control.bodies_of(node):
                pairs = list(zip(body.graph.find_nodes(op="placeholder"), given, strict=True))[carried:]
                self._outer |= {inner: self.source(outer) for inner, outer in pairs}
        self._constants = self._weights.difference(state)
        for node in self._order:
            is_computed = node.op == "call_function" and not control.is_control(node) and "type" in node.meta
            if node.op == "get_attr" or (
                is_computed and not _symbols([node]) and self._constants.issuperset(self._inputs(node))
            ):
                self._constants.add(node)

    def source(self, node: fx.Node) -> fx.Node:
        return self._outer.get(node, node)

    def _inputs(self, node: fx.Node) -> list[fx.Node]:
        return [self.source(each) for each in node.all_input_nodes]

    def _is_repeated(self, node: fx.Node) -> bool:
        return node in self._weights or node in self._constants or node.target in _FREE

    def _needed(self, roots: Iterable[fx.Node], free: set[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """What must be computed for `roots`, of the `free` nodes and the repeated ones, and what is read."""
        found: set[fx.Node] = set()
        read, pending = set(), [self.source(root) for root in roots]
        while pending:
            node = pending.pop()
            if node not in free and not self._is_repeated(node):
                read.add(node)
            elif node not in found:
                found.add(node)
                pending += self._inputs(node)
        return sorted(found, key=self._order.__getitem__), sorted(read, key=self._order.__getitem__)

    def _leaf(
        self,
        name: str,
        free: set[fx.Node],
        results: Sequence[fx.Node],
        guards: Sequence[fx.Node],
        updates: dict[fx.Node, fx.Node],
        parameters: Sequence[fx.Node] | None = None,
    ) -> Function:
        nodes, read = self._needed([*results, *guards, *updates, *updates.values()], free)
        function = Function(name, list(read if parameters is None else parameters))
        function.sizes = list(_symbols([*function.parameters, *nodes]))
        function.weights = [node for node in nodes if node in self._weights]
        function.nodes = [node for node in nodes if node not in self._weights]
        function.results, function.updates = list(results), updates
        self.functions.append(function)
        return function

    def body(
        self, name: str, graph: fx.Graph, parameters: Sequence[fx.Node], carried: Sequence[fx.Node] = ()
    ) -> None:
        calls, results = _calls(graph), _results(graph)
        updates = dict(zip(carried, results, strict=False))
        results = results[len(carried) :]
        if any(map(control.is_control, calls)):
            self.director(name, graph, parameters, results, updates)
        else:
            self._leaf(name, set(calls), results, _guards(calls), updates, parameters)

    def director(
        self,
        name: str,
        graph: fx.Graph,
        parameters: Sequence[fx.Node],
        results: Sequence[fx.Node],
        updates: dict[fx.Node, fx.Node],
    ) -> Function:
        director = Function(name, list(parameters))
        director.arguments = [Value(node.meta["type"]) for node in parameters]
        _Director(self, director).cut(_calls(graph), [self.source(each) for each in results], updates)
        inside = list(control.all_nodes(graph))
        used = _symbols([*parameters, *inside, *self._needed(inside, set(inside))[0]])
        director.sizes = [symbol for symbol in used if symbol not in _defined(inside)]
        self.functions.append(director)
        return director


def _defined(nodes: Iterable[fx.Node]) -> set[Any]:
    found: set[Any] = set()
    for node in (node for node in nodes if control.is_control(node) and "is_repeat" not in node.meta):
        found.update(node.args[4] if node.target is control.branch else node.args[1:2])  # type: ignore[arg-type]
    return found


def _stops(calls: Sequence[fx.Node]) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """The nodes up to each wait for the device, and the control nodes there. The last has none of those.

    Sizes are read together, just before the first of them is needed.
    """
    work: list[fx.Node] = []
    pending: list[fx.Node] = []
    for node in calls:
        awaited = {each.args[1] for each in pending}
        is_due = bool(control.bodies_of(node)) or not awaited.isdisjoint(_symbols([node]))
        is_barrier = any(each.meta["is_barrier"] for each in pending)
        if pending and (is_due or (is_barrier and node.target is not control.measure)):
            yield work, pending
            work, pending = [], []
        if node.target is control.measure:
            pending.append(node)
        elif control.is_control(node):
            yield work, [node]
            work = []
        elif not (node.target is operator.getitem and control.is_control(node.all_input_nodes[0])):
            work.append(node)
    if pending:
        yield work, pending
        work = []
    yield work, []


class _Director:
    def __init__(self, outline: Outline, function: Function) -> None:
        self._outline, self._function = outline, function
        self._values = dict(zip(function.parameters, function.arguments, strict=True))
        self._count = 0

    def _name(self) -> str:
        self._count += 1
        return f"{self._function.name}.{self._count}"

    def cut(
        self, calls: Sequence[fx.Node], results: Sequence[fx.Node], updates: dict[fx.Node, fx.Node]
    ) -> None:
        outline, stops = self._outline, list(_stops(calls))
        unplaced: set[fx.Node] = set()
        plans = []
        for work, controls in stops:
            unplaced |= {node for node in work if not outline._is_repeated(node)}
            guards = _guards(work)
            own, shared = self._demands(controls) if controls else ([*results, *updates.values()], [])
            placed = unplaced.intersection(outline._needed([*own, *shared, *guards], unplaced)[0])
            placed |= {user for node in placed for user in node.users if user.target is operator.getitem}
            unplaced -= placed
            plans.append((placed, guards, own, shared, controls))

        # What a later step reads as it is. A result is made last, unless an earlier function has it anyway.
        kept: set[fx.Node] = set()
        for placed, guards, own, shared, _ in plans:
            kept.update(shared, outline._needed([*own, *shared, *guards], placed)[1])
        for placed, guards, own, shared, controls in plans[:-1]:
            passed = sorted(placed & kept, key=outline._order.__getitem__)
            values = self._call(placed, [*passed, *own], guards, {}, controls[0])
            self._values |= zip(passed, values, strict=False)
            self._control(controls, values[len(passed) :], shared)

        placed, guards, *_ = plans[-1]
        ready = {node: self._values[node] for node in results if node in self._values}
        for node in self._function.parameters:
            ready.pop(node, None)
        returned = [ready.pop(node, None) for node in results]
        missing = [node for node, value in zip(results, returned, strict=True) if value is None]
        made = iter(self._call(placed, missing, guards, updates, calls[-1]))
        self._function.returned = [value or next(made) for value in returned]

    def _demands(self, controls: Sequence[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
        """What they need in memory of their own, and what their bodies read."""
        node: Any = controls[0]
        if node.target is control.measure:
            return [each.all_input_nodes[0] for each in controls], []
        own, operands = (
            (node.args[3], node.args[4]) if node.target is control.loop else (node.args[:1], node.args[3])
        )
        return list(own), self._outline._needed(operands, set())[1]

    def _call(
        self,
        free: set[fx.Node],
        results: Sequence[fx.Node],
        guards: Sequence[fx.Node],
        updates: dict[fx.Node, fx.Node],
        origin: fx.Node,
    ) -> list[Value]:
        values = [Value(node.meta["type"]) for node in results]
        if results or guards or updates:
            callee = self._outline._leaf(self._name(), free, results, guards, updates)
            operands = [self._values[node] for node in callee.parameters]
            self._function.steps.append(Step("call", origin, operands, values, [callee.name]))
        return values

    def _control(self, controls: Sequence[fx.Node], own: Sequence[Value], shared: Sequence[fx.Node]) -> None:
        node: Any = controls[0]
        operands = [*own, *(self._values[each] for each in shared)]
        names = [self._name() for _ in control.bodies_of(node)]
        for name, body in zip(names, control.bodies_of(node), strict=True):
            carried = body.graph.find_nodes(op="placeholder")[: len(own) * (node.target is control.loop)]
            self._outline.body(name, body.graph, [*carried, *shared], carried)
        if node.target is control.measure:
            step = Step("measure", node, operands, sizes=[str(each.args[1]) for each in controls])
        elif node.target is control.branch:
            step = Step("branch", node, operands, list(map(Value, _types(node))), names, list(node.args[4]))
        else:
            step = Step(
                "loop",
                node,
                operands,
                (),
                names,
                [] if node.args[0] is None else [node.args[1], _count(node)],
            )
        self._function.steps.append(step)
        for user in node.users:
            self._values[user] = (own if node.target is control.loop else step.results)[user.args[1]]
