"""Chooses which loop of an elementwise nest becomes the lanes, and how the others are walked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..codegen.planner import Planner, unless_among
from ..loops.domain import step_size, volume
from ..loops.expr import Expr, substitute, walk
from ..loops.flat import Flattener
from ..loops.index import Index, Var, as_index
from ..loops.nodes import Store
from .arrangement import accesses, arrange, operations
from .lanes import lane_cost, scattering, vector_width, vector_widths
from .machine import Machine
from .packing import runs_along
from .plans import CpuMapPlan

_SHORT_SIDE, _LONG_SIDE = 16, 128
_LONGEST_RUN = 2048
_MOST_TRANSPOSED = 4
_WINDOW_COUNTS = (6, 4, 7, 5)
_MOST_WINDOWS = 16


class MapPlanner(Planner[CpuMapPlan]):
    """If `shared`, the iterations are divided between the workgroups."""

    plan_type = CpuMapPlan

    def __init__(
        self, variables: Sequence[Var], stores: Sequence[Store], machine: Machine, shared: bool
    ) -> None:
        flatten = Flattener()
        (self.loops,), self.stores = arrange([variables], [flatten.store(store) for store in stores])
        self.shared, self.work = shared, operations(self.stores)
        self._lanes, self._touched = machine.lanes, accesses(self.stores)
        guards = (x for x in walk(store.value for store in self.stores) if x.op == "guarded")
        self._targets = {store.target for store in self.stores}
        self._guarded = {found for x in guards for found in x.loads}

    def turned(self, inner: Var, across: Var) -> list[Expr]:
        """What would be gathered along `inner`, but can be made along `across` and transposed.

        That is some loads, or else a whole value: a window, or a padded image.
        """
        gathered = [a for a in self._touched if scattering(a, inner, self._lanes) == 1]
        able = [a for a in gathered if a not in self._targets and a.address.stride(across) in (1, -1)]
        loose = [a for a in able if a not in self._guarded]
        if len(self.stores) == 1 and (loose != able or len(able) > 1):
            value = self.stores[0].value
            if able == gathered and runs_along(value, across) and self._targets.isdisjoint(value.loads):
                return [value]
        return loose[:_MOST_TRANSPOSED]

    def transposed_block(self, inner: Var, across: Var) -> tuple[int, int]:
        """Its lengths along the two. A padded image is read in long runs, since its planes lie far apart."""
        first = self.turned(inner, across)[0]
        gap = max(step_size(found.address, inner) for found in first.loads)
        is_tall = first.op != "load" and gap > step_size(self.stores[0].address, across)
        return (_SHORT_SIDE, _LONG_SIDE) if is_tall else (_LONG_SIDE, _SHORT_SIDE)

    def proposals(self) -> Iterator[CpuMapPlan]:
        if not self.loops:
            yield CpuMapPlan(width=self._lanes)
            return
        first, *others = self._ranked_lanes()
        best = self._along(*first)
        yield best
        yield from (replace(best, width=width) for width in vector_widths(self._lanes))
        if best.windows:
            yield from (replace(best, windows=count) for count in (*_WINDOW_COUNTS, 0))
        if best.run:
            yield from (replace(best, run=run) for run in (best.run // 4, best.run * 4))
        yield from (self._along(*other) for other in others)

    def _ranked_lanes(self) -> list[tuple[Var, Var | None]]:
        """A loop for the lanes, and perhaps one to transpose along."""
        costs: dict[tuple[Var, Var | None], float] = {}
        for inner in reversed(self.loops):
            scattered = sum(scattering(access, inner, self._lanes) for access in self._touched)
            costs[inner, None] = lane_cost(inner, self.work, scattered, self._lanes)
            for across in self.loops if scattered else ():
                if across.extent.example >= self._lanes // 2 and (turned := self.turned(inner, across)):
                    is_whole = turned[0].op != "load"
                    remaining = 0.3 if is_whole else scattered - 0.7 * len(turned)
                    costs[inner, across] = lane_cost(inner, self.work, remaining, self._lanes)
        return sorted(costs, key=costs.__getitem__)

    def _along(self, inner: Var, across: Var | None) -> CpuMapPlan:
        outer = [loop for loop in self.loops if loop != inner]
        plan = CpuMapPlan(lanes_along=self.loops.index(inner), width=self._lanes)
        if across is not None:
            width = self._width_in_blocks(inner.extent, self.transposed_block(inner, across)[0])
            return replace(plan, width=width, transposed_along=self.loops.index(across))
        if self.shared and volume(outer).example < 16 and (inner.extent.static or 2**30) > _LONGEST_RUN:
            return replace(plan, width=self._width_in_blocks(inner.extent, _LONGEST_RUN), run=_LONGEST_RUN)
        if self.shared and outer and self._slides(outer[-1], inner):
            count = next((n for n in _WINDOW_COUNTS if outer[-1].extent % n == 0), _WINDOW_COUNTS[0])
            return replace(plan, windows=count)
        return replace(plan, width=vector_width(inner.extent, self._lanes, self.work))

    def _width_in_blocks(self, extent: Index, length: int) -> int:
        if extent % length == 0:
            return vector_width(as_index(length), self._lanes, self.work)
        width = vector_width(extent, self._lanes, self.work)
        # Where the last block is shorter than the rest, a block's length is known only at run time.
        return min(width, 2 * self._lanes, length) if extent.example > length else width

    def _slides(self, loop: Var, inner: Var) -> bool:
        """Whether the next iteration of `loop` reads much of what this one does."""
        loads = {found for store in self.stores for found in store.value.loads if inner in found.variables}
        if len(self.stores) > 2 or len(loads) < 9 or loop.extent.example < 4:
            return False
        moved = {substitute(found, {loop: loop.index + 1}) for found in loads}
        return 2 * len(loads & moved) >= len(loads)

    def objections(self, plan: CpuMapPlan) -> Iterator[str]:
        places = range(len(self.loops))
        yield from unless_among(plan, "lanes_along", places or [0])
        yield from unless_among(plan, "width", vector_widths(self._lanes))
        if plan.transposed_along is not None:
            able = [n for n in places if self.turned(self.loops[plan.lanes_along], self.loops[n])]
            yield from unless_among(plan, "transposed_along", [None, *able])
        if (plan.transposed_along is not None) + (plan.run > 0) + (plan.windows > 0) > 1:
            yield "transposed_along, run and windows exclude each other"
        if plan.windows > (most := _MOST_WINDOWS if len(places) > 1 else 0):
            yield f"windows can be at most {most}"
