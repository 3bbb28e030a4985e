"""Convolutions whose groups are narrower than a vector: depthwise ones, and those of a few channels a group.

The lanes are channels, and neighbouring windows share their inputs and weights in registers. In a group of
several channels, the sums move round the group's lanes, and so meet each of its inputs where that lies.
Taps that fall in the padding are left out, as in eager.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from ..codegen.planner import Planner
from ..codegen.writer import Value
from ..loops.domain import step_size, volume
from ..loops.expr import FALSE, TRUE, Expr, Rewriter, conjuncts, guarded, nonneg, substitute
from ..loops.index import Index, Var, as_index, ceil_div
from ..loops.nodes import Plan, Product, Store
from .emitter import CpuEmitter
from .machine import Machine
from .tile import multiply_add

_MOST_WINDOWS = 24
_USUAL_WINDOWS, _WINDOWS_OF_A_WHOLE_ROW = 8, 14
_HELD_WEIGHTS = 7
_VECTORS_OF_A_UNIT = 16
_MOST_BORDERS = 6
# Channels that lie so many elements apart soon fill one set of the cache.
_FAR_APART = 128


@dataclass(eq=False)
class Sliding(Product):
    """result = the sum over `turn` and `taps` of source * weight, at line `batch`, place `m`, channel `n`.

    The last of `taps` runs along `m`. A group has a channel for each turn, and what a turn sums at one
    channel belongs to the result that lies as many channels on, round the group, as there are turns to come.
    """

    turn: Var
    taps: tuple[Var, ...]
    source: Expr
    weight: Expr

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.batch, self.m, self.n, self.turn, *self.taps

    @property
    def flops(self) -> int:
        return 2 * volume(self.loops).example

    def would_scatter(self, store: Store) -> bool:
        return step_size(store.address, self.n) >= _FAR_APART


@dataclass(frozen=True, kw_only=True)
class CpuSlidingPlan(Plan):
    windows: int  # Neighbouring places that are summed together.


class SlidingPlanner(Planner[CpuSlidingPlan]):
    plan_type = CpuSlidingPlan

    def __init__(self, node: Sliding, machine: Machine) -> None:
        self.node, self.instruction = node, machine.instructions_for(node.dtype)[0]

    def proposals(self) -> Iterator[CpuSlidingPlan]:
        places, (rows, vectors) = self.node.m.extent.static, self.instruction.tiles[0]
        # A product's tile leaves three registers or more for its operands.
        room = rows * vectors + 3 - min(self.node.taps[-1].extent.example, _HELD_WEIGHTS)
        if places and places <= min(room, _WINDOWS_OF_A_WHOLE_ROW):
            yield CpuSlidingPlan(windows=places)
        for most in (min(room, _USUAL_WINDOWS), min(room, _WINDOWS_OF_A_WHOLE_ROW), 4):
            yield CpuSlidingPlan(windows=-(-places // -(-places // most)) if places else most)

    def objections(self, plan: CpuSlidingPlan) -> Iterator[str]:
        node = self.node
        if plan.windows > _MOST_WINDOWS:
            yield f"windows can be at most {_MOST_WINDOWS}"
        if not node.taps or node.taps[-1].extent.static is None:
            yield "the number of taps along a line must be known when compiling"
        if not 0 < (node.turn.extent.static or 0) <= self.instruction.lanes:
            yield "a group must fit in a vector"


def pads_with_zeros(value: Expr) -> bool:
    return value.op == "guarded" and value.args[2].op == "const" and value.args[2].detail == 0


def _apart_from_padding(node: Sliding) -> tuple[list[Expr], Expr]:
    """The bounds of the image, and the source within them."""
    bounds: list[Expr] = []
    source = node.source
    while pads_with_zeros(source) and all(_is_bound(test, node) for test in conjuncts(source.args[0])):
        bounds, source = [*bounds, *conjuncts(source.args[0])], source.args[1]
    return bounds, source


def _is_bound(test: Expr, node: Sliding) -> bool:
    """Whether `test` is the same for all channels, and holds between any places and taps where it holds."""
    *outer, tap = node.taps
    if test.op != "nonneg" or test.variables & {node.n, node.turn} or test.loads:
        return False
    if test.variables & {node.m, tap} and not test.variables.isdisjoint(outer):
        return False
    return all(test.indices[0].stride(loop) is not None for loop in (node.m, tap))


def emit_sliding(e: CpuEmitter, planner: SlidingPlanner, plan: CpuSlidingPlan) -> None:
    _SlidingKernel(e, planner, plan.windows).emit()


class _SlidingKernel:
    def __init__(self, e: CpuEmitter, planner: SlidingPlanner, windows: int) -> None:
        self._e, self._node, self._instruction, self._windows = e, planner.node, planner.instruction, windows
        node, self._lanes = planner.node, planner.instruction.lanes
        self._tap, self._group = node.taps[-1], node.turn.extent.example
        self._span = self._lanes // self._group * self._group
        bounds, self._source = _apart_from_padding(node)
        self._ends = [test for test in bounds if test.variables & {node.m, self._tap}]
        self._has_line = _all([test for test in bounds if test not in self._ends])
        self._vectors = ceil_div(node.n.extent, self._span)
        self._block = e.variable("block", ceil_div(self._vectors, _VECTORS_OF_A_UNIT))
        self._run = e.variable("run", ceil_div(node.m.extent, windows))

    def emit(self) -> None:
        e, node, run = self._e, self._node, self._run
        cycles = volume([node.batch, node.m]) * self._vectors * (volume([node.turn, *node.taps]) + 4)
        with e.shared_nest([node.batch, run, self._block], cycles):
            if (borders := self._borders()) is not None:
                self._by_case(borders)
                return
            first = run.index * self._windows
            e.branch(
                e.value(self._is_clear(first)),
                partial(self._emit_run, first, is_clear=True),
                partial(self._emit_run, first, is_clear=False),
            )

    def _is_clear(self, first: Index) -> Expr:
        """Whether all of a run's windows exist, and none of them reaches the padding at a line's end."""
        node, last = self._node, first + self._windows - 1
        corners = [
            Rewriter({node.m: place, self._tap: as_index(tap)})
            for place in (first, last)
            for tap in (0, self._tap.extent.example - 1)
        ]
        return _all([nonneg(node.m.extent - 1 - last), *(at(test) for at in corners for test in self._ends)])

    def _borders(self) -> list[int] | None:
        """The runs that are not clear, if that is known, and they are few enough for a version each."""
        count = self._run.extent.static
        if count is None:
            return None
        borders: list[int] = []
        # The clear runs lie side by side.
        for numbers in (range(count), range(count - 1, -1, -1)):
            for number in numbers:
                if number in borders or self._is_clear(as_index(number * self._windows)) is TRUE:
                    break
                borders.append(number)
                if len(borders) > _MOST_BORDERS:
                    return None
        return borders

    def _by_case(self, borders: Sequence[int]) -> None:
        e, run = self._e, self._run
        matches = [nonneg(run.index - number) & nonneg(number - run.index) for number in borders]
        for number, match in zip(borders, matches, strict=True):
            with e.when(e.value(match)):
                self._emit_run(as_index(number * self._windows), is_clear=False)
        if run.extent != len(borders):
            with e.when(e.value(_all([~match for match in matches]))):
                self._emit_run(run.index * self._windows, is_clear=True)

    def _emit_run(self, first: Index, is_clear: bool) -> list[Value]:
        e, node = self._e, self._node
        exists = [TRUE if is_clear else nonneg(node.m.extent - 1 - first - n) for n in range(self._windows)]
        places = {first + n: test for n, test in enumerate(exists) if test is not FALSE}
        vector = e.variable("vector", e.block(self._block.index, _VECTORS_OF_A_UNIT, self._vectors))
        with e.nest([vector]):
            number = self._block.index * _VECTORS_OF_A_UNIT + vector.index
            with e.vector(self._lanes, e.block(number, self._span, node.n.extent)) as lane:
                channel = number * self._span + lane
                zeros = [e.constant(0, node.dtype, self._lanes)] * len(places)
                add_line = partial(self._add_line, places, channel, TRUE if is_clear else _all(self._ends))
                sums = e.fold(
                    node.turn, zeros, lambda sums: self._over(node.taps[:-1], add_line, self._moved(sums))
                )
                for (place, test), total in zip(places.items(), sums, strict=True):
                    at = Rewriter({node.m: place, node.n: channel}, {node.result: e.wrap(total)})
                    with e.scope() if test is TRUE else e.when(e.value(test)):
                        e.store_all([store.rewritten(at) for store in node.stores])
        return []

    def _moved(self, sums: list[Value]) -> list[Value]:
        """Each sum one lane on, round its group."""
        group = self._group
        sources = [n - n % group + (n - 1) % group if n < self._span else n for n in range(self._lanes)]
        return sums if group == 1 else [self._e.shuffle(total, total, sources) for total in sums]

    def _over(
        self, taps: Sequence[Var], add_line: Callable[[list[Value]], list[Value]], sums: list[Value]
    ) -> list[Value]:
        e = self._e
        if taps:
            return e.fold(taps[0], sums, partial(self._over, taps[1:], add_line))
        if self._has_line is TRUE:
            return add_line(sums)
        return e.branch(e.value(self._has_line), lambda: add_line(sums), lambda: sums)

    def _add_line(
        self, places: dict[Index, Expr], channel: Index, inside: Expr, sums: list[Value]
    ) -> list[Value]:
        """One line of taps. Each input is loaded once, and goes to all the windows that hold it."""
        e, node, sums, count = self._e, self._node, list(sums), self._tap.extent.example
        source = guarded(inside, substitute(self._source, {node.n: channel}), 0)
        weight = substitute(node.weight, {node.n: channel})
        for start in range(0, count, _HELD_WEIGHTS):
            taps = [as_index(tap) for tap in range(start, min(start + _HELD_WEIGHTS, count))]
            users: dict[Expr, list[tuple[int, Index]]] = {}
            for window, place in enumerate(places):
                for tap in taps:
                    term = substitute(source, {node.m: place, self._tap: tap})
                    users.setdefault(term, []).append((window, tap))
            with e.scope():
                for term, uses in users.items():
                    if term.op == "const":
                        continue
                    value = e.value(guarded([*places.values()][uses[0][0]], term, 0))
                    for window, tap in uses:
                        factor = e.value(substitute(weight, {self._tap: tap}))
                        sums[window] = multiply_add(e, self._instruction, value, factor, sums[window])
        return sums


def _all(tests: Sequence[Expr]) -> Expr:
    return reduce(Expr.__and__, tests, TRUE)
