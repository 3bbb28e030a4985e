"""Finds the first node that makes an infinity or a NaN which the graph's author did not mean.

An overflow to +inf is always a finding, even if the results are finite: rsqrt(inf) is a quiet zero.
What else is not finite may be a mask, so it is followed to see what becomes of it.
"""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from .._base.dtypes import HALVES
from .._base.primitives import VIEWS
from .._base.progress import announce
from .._graph import stepping
from .._graph.graph import Graph
from .._graph.specs import HALF, Origin, dtype_name
from .._graph.widening import TO_DOUBLE, TO_SINGLE, Widened, widened

_LOWEST = {torch.finfo(dtype).min for dtype in (*HALF, torch.float32, torch.float64)}
_TAKES_MASKS = re.compile(r"softmax|attention|logsumexp|^(exp2?|a?max|maximum|clamp(_min)?|clip)_?$")
_SELECTS = re.compile(r"^(where|masked_fill|nan_to_num|index_put|setitem)_?$")
_COPIES = {"getitem", "contiguous", "flatten", *(name.split(".")[1] for name in VIEWS)}
_UNINITIALISED = re.compile(r"^(new_)?empty")


@dataclass(frozen=True)
class Range:
    """`low` and `high` are over the finite values, and are None if there is none."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    low: float | None
    high: float | None
    infinities: int
    nans: int

    @staticmethod
    def of(name: str, tensor: Tensor) -> "Range":
        finite = tensor[tensor.isfinite()] if kinds(tensor) else tensor
        low, high = (float(end) for end in finite.double().aminmax()) if finite.numel() else (None, None)
        counts = int(tensor.isinf().sum()), int(tensor.isnan().sum())
        return Range(name, dtype_name(tensor.dtype), tuple(tensor.shape), low, high, *counts)


@dataclass(eq=False)
class Event:
    """A node whose result has a kind of non-finite value that its operands lack."""

    node: fx.Node
    operands: list[Range]
    result: Range
    # The same operation on the same operands, in f32 or, for one that is in f32 already, in f64.
    wide: Range | None
    is_only_negative: bool
    is_deliberate: bool = False
    # An event is a finding unless it is deliberate, or is absorbed and does not escape.
    is_absorbed: bool = False
    escapes: bool = False

    @property
    def origin(self) -> Origin:
        return stepping.origin(self.node)

    @property
    def is_overflow(self) -> bool:
        narrow, wide = self.result, self.wide
        return wide is not None and wide.infinities + wide.nans < narrow.infinities + narrow.nans

    def may_end_in(self, operation: str) -> bool:
        is_masking = self.is_only_negative and _TAKES_MASKS.search(operation)
        return bool(is_masking or (not self.is_overflow and _SELECTS.search(operation)))

    @property
    def is_finding(self) -> bool:
        return not self.is_deliberate and (self.escapes or not self.is_absorbed)


@dataclass
class Scan:
    first: Event | None = None
    ignored: list[Event] = field(default_factory=list)
    # Inputs and weights that are not finite to begin with.
    given: list[Range] = field(default_factory=list)
    # The nodes whose values do not fit their half dtype.
    too_large: list[str] = field(default_factory=list)


def kinds(value: Any) -> set[str]:
    """Which of "inf", "-inf" and "nan" are in the tensors and numbers of `value`."""
    found = set()
    for leaf in pytree.tree_leaves(value):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            found.add(repr(leaf))
        elif isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel():
            ends = {repr(float(end)) for end in leaf.aminmax()}
            if "nan" in ends:
                ends |= {repr(end) for end in (math.inf, -math.inf) if (leaf == end).any()}
            found |= ends & {"inf", "-inf", "nan"}
    return found


def scan(graph: Graph, values: Sequence[Any], *, primitives: bool = False, advise: bool = True) -> Scan:
    """Runs the source, or its `primitives`, on one value for each placeholder."""
    module = graph.module if primitives else graph.original
    run = stepping.primitive_caller(graph, values) if primitives else stepping.call
    known = stepping.bound(module, stepping.fresh(graph, values))
    scanner = _Scanner(run, {stepping.origin(node).node for node in graph.module.graph.nodes})
    given = [Range.of(stepping.origin(n).node, v) for n, v in known.items() if n.users and _is_spoilt(v)]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for node, value in stepping.walk(module.graph.nodes, known, scanner.visit):
            if node.op == "output":
                updated = [
                    v for v, flag in zip(known.values(), stepping.mutated_flags(graph), strict=False) if flag
                ]
                for event in scanner.causes((value, updated)):
                    event.escapes = True
        first = next((event for event in scanner.events if event.is_finding), None)
        earlier = scanner.events[: scanner.events.index(first) if first else None]
        found = Scan(first, earlier, given)
        if advise and first is not None and first.is_overflow and first.result.dtype in HALVES:
            torch.manual_seed(0)
            known = stepping.bound(module, widened(stepping.fresh(graph, values)))
            found.too_large = _too_large(module, known, run, scanner.limits, first, scanner.events)
    return found


def _is_spoilt(value: Any) -> bool:
    return isinstance(value, Tensor) and bool(kinds(value))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Scanner:
    """`computed` names the nodes whose values matter: of the others, only the shape is read."""

    def __init__(self, run: stepping.Visit, computed: set[str]) -> None:
        self.events: list[Event] = []
        self.limits: dict[fx.Node, float] = {}
        self._run, self._computed = run, computed
        # By storage, so that a write through a view marks its base.
        self._causes: dict[int, set[Event]] = {}

    def causes(self, value: Any) -> set[Event]:
        spoilt = filter(_is_spoilt, stepping.tensors_in(value))
        return {event for tensor in spoilt for event in self._causes.get(_storage(tensor), ())}

    def visit(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        announce("run eager", node.name)
        name, operands = stepping.short_name(node), (args, kwargs)
        had = kinds(operands)
        causes = self.causes(operands) if had else set()
        in_place = stepping.writes_in_place(node)
        if in_place:
            operands = stepping.map_tensors(torch.clone, operands)
        with stepping.Declared():
            value = self._run(node, args, kwargs)
        results = _read_results(node, args, value) if stepping.origin(node).node in self._computed else []
        if _UNINITIALISED.search(name):
            return stepping.map_tensors(Tensor.zero_, value)
        if halves := [torch.finfo(tensor.dtype).max for tensor in results if tensor.dtype in HALF]:
            self.limits[node] = min(halves)

        has = kinds(results)
        for event in causes:
            if "nan" in has - had:
                event.escapes = True
            elif event.may_end_in(name):
                event.is_absorbed = True
        if has - had and not (causes and any(event.escapes for event in causes)):
            self.events.append(self._event(node, operands, results, had, has - had))
            causes.add(self.events[-1])
        for tensor in results if has else ():
            self._causes[_storage(tensor)] = causes
        return value

    def _event(
        self, node: fx.Node, operands: Any, results: list[Tensor], had: set[str], new: set[str]
    ) -> Event:
        position = next(n for n, tensor in enumerate(results) if kinds(tensor) & new)
        result = results[position]
        named = {}
        for source, value in zip(
            *map(pytree.tree_leaves, ((node.args, node.kwargs), operands)), strict=False
        ):
            if isinstance(source, fx.Node) and isinstance(value, Tensor) and not value.is_complex():
                named[source] = Range.of(stepping.origin(source).node, value)
        numbers = [leaf for leaf in pytree.tree_leaves(operands) if isinstance(leaf, float)]
        wide = self._widened(node, operands, result.dtype, position)
        event = Event(node, list(named.values()), Range.of(node.name, result), wide, new == {"-inf"})
        # The lowest number of a dtype is a mask, which any addition or narrowing takes to -inf.
        is_lowest = not _LOWEST.isdisjoint([*numbers, *(operand.low for operand in event.operands)])
        is_sign_change = bool(had) and "nan" not in new and not event.is_overflow
        event.is_deliberate = (event.is_only_negative and is_lowest) or is_sign_change
        return event

    def _widened(self, node: fx.Node, operands: Any, dtype: torch.dtype, position: int) -> Range | None:
        if dtype == torch.float64:
            return None
        mode = Widened(TO_SINGLE if dtype in HALF else TO_DOUBLE)
        args, kwargs = widened(operands, mode.types)
        try:
            with mode:
                value = self._run(node, args, kwargs)
        except RuntimeError:
            return None
        return Range.of(node.name, _read_results(node, args, value)[position])


def _read_results(node: fx.Node, args: Any, value: Any) -> list[Tensor]:
    if stepping.writes_in_place(node):
        return stepping.tensors_in(args[0])
    if isinstance(value, tuple | list) and all(user.target is operator.getitem for user in node.users):
        value = [value[user.args[1]] for user in node.users]  # type: ignore[index]
    return stepping.tensors_in(value)


def _too_large(
    module: fx.GraphModule,
    known: dict[fx.Node, Any],
    run: stepping.Visit,
    limits: dict[fx.Node, float],
    first: Event,
    events: Sequence[Event],
) -> list[str]:
    """Runs the whole graph in f32, to name at once all that an overflow would move on to."""
    masks = {event.node for event in events if not event.is_finding}
    names = {first.origin.node: None}
    for node, value in stepping.walk(module.graph.nodes, known, stepping.in_mode(Widened(), run)):
        announce("run eager in f32", node.name)
        if node in masks or not masks.isdisjoint(node.all_input_nodes):
            # What a mask is added to is as large as the mask, until something makes it small again.
            if _largest(value) > limits.get(node, 65504.0):
                masks.add(node)
        elif node in limits and _largest(value) > limits[node] and stepping.short_name(node) not in _COPIES:
            names[stepping.origin(node).node] = None
    return list(names)


def _largest(value: Any) -> float:
    floats = [t for t in stepping.tensors_in(value) if t.is_floating_point() and t.numel()]
    return max((float(t.nan_to_num(0, 0, 0).abs().max()) for t in floats), default=0.0)
