"""Chooses the lanes of a Rows kernel: along a row if its elements lie side by side, or else across rows."""

from collections.abc import Iterator
from dataclasses import replace

from ..._base.errors import UsageError
from ..codegen.planner import Planner, unless_among
from ..loops.domain import volume
from ..loops.flat import Flattener
from ..loops.index import ONE, Var
from ..loops.nodes import Rows
from .arrangement import accesses, arrange, operations
from .lanes import lane_cost, scattering, vector_width, vector_widths
from .machine import Machine
from .plans import CpuRowsPlan
from .sweeps import held_between_sweeps, in_sweep, overflows, sweeps_of


class RowsPlanner(Planner[CpuRowsPlan]):
    plan_type = CpuRowsPlan

    def __init__(self, node: Rows, machine: Machine) -> None:
        held = held_between_sweeps(node)
        if overflows(node, held, machine):
            raise UsageError("a row may not fit in scratch memory: run spill-rows first")
        self._lanes = machine.lanes
        self.sweeps = sweeps_of(node.stages)
        flatten = Flattener()
        stores = [flatten.store(stage.store) for stage in node.stages]
        self.private = {store.buffer for store in stores if store.buffer.role == "local"}
        self.held = {flatten.alias(buffer) for buffer in held}
        (self.rows, self.columns), stores = arrange([[node.row], [node.column]], stores, self.private)
        self.loops = [*self.rows, *self.columns] or [Var("one", ONE)]
        self.stages = [replace(stage, store=s) for stage, s in zip(node.stages, stores, strict=True)]
        self._swept = [stage.store for stage in self.stages if in_sweep(stage)]
        self.work = operations(self._swept)

    def proposals(self) -> Iterator[CpuRowsPlan]:
        reduced = {stage.store.buffer for stage in self.stages if not stage.per_column}
        touched = accesses(self._swept, self.private | reduced)
        once = 8 * len(reduced) / max(volume(self.columns).example, 1)

        def cost(loop: Var) -> float:
            scattered = sum(scattering(access, loop, self._lanes) for access in touched)
            return lane_cost(loop, self.work, scattered, self._lanes) + (once if loop in self.columns else 0)

        for inner in sorted(reversed(self.loops), key=cost):
            best = vector_width(inner.extent, self._lanes, self.work // (max(self.sweeps) + 1))
            for width in (best, *vector_widths(self._lanes)):
                yield CpuRowsPlan(lanes_along=self.loops.index(inner), width=width)

    def objections(self, plan: CpuRowsPlan) -> Iterator[str]:
        yield from unless_among(plan, "lanes_along", range(len(self.loops)))
        # Scratch memory has room for one register's worth of rows.
        holds_rows = self.held and self.loops[plan.lanes_along] in self.rows
        yield from unless_among(plan, "width", [self._lanes] if holds_rows else vector_widths(self._lanes))
