"""Reductions, norms and softmax: a team of threads takes each row through all of its stages.

A short row is read once and stays in registers. A long or dynamic one is swept once for each reduction
that a later stage waits for, and what lies between is computed again, never stored.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from ..codegen.long_sums import fold_in_blocks
from ..codegen.writer import Value
from ..loops.expr import TRUE, Expr, Rewriter, nonneg, select, walk
from ..loops.index import Index, ceil_div
from ..loops.nodes import identity
from .emitter import GpuEmitter
from .exchange import reduce_across
from .plans import GpuRowsPlan
from .rows_plan import MOST_HELD_STEPS, RowsPlanner, Step
from .walk import Walk


def generate_rows(g: GpuEmitter, nest: RowsPlanner, plan: GpuRowsPlan) -> None:
    rows, columns = nest.rows, replace(nest.columns, width=plan.width)
    team, together, by_row = plan.team, plan.rows, plan.by_row
    for loop in nest.node.loops:
        g.require_narrow(loop.extent)
    with g.workgroups(ceil_div(rows.steps, together), team * together) as workgroup:
        member, neighbour = (
            (g.thread // together, g.thread % together) if by_row else (g.thread % team, g.thread // team)
        )
        row, is_row = g.clamped(workgroup * together + neighbour, rows.steps)
        on_row = Rewriter(rows.at(row))
        placed = []
        for step in nest.steps:
            store = columns.arranged.store(rows.arranged.store(step.stage.store))
            placed.append(Step(replace(step.stage, store=store.rewritten(on_row)), step.result))
        _Team(g, columns, team, together if by_row else 1, member, is_row).run(placed)


class _Team:
    def __init__(
        self, g: GpuEmitter, columns: Walk, size: int, stride: int, member: Index, is_row: Expr
    ) -> None:
        self._g, self._columns, self._size, self._stride = g, columns, size, stride
        self._member, self._is_row = member, is_row
        self._turns = ceil_div(columns.steps, size)
        held = self._turns.static is not None and self._turns.static <= MOST_HELD_STEPS
        self._held = [self._turn(turn) for turn in range(self._turns.example)] if held else None

    def _turn(self, turn: Index | int) -> tuple[Rewriter, Expr]:
        column, inside = self._g.clamped(self._member + turn * self._size, self._columns.steps)
        return Rewriter(self._columns.at(column, self._g.lane(self._columns.width))), inside

    def run(self, steps: Sequence[Step]) -> None:
        sweep: list[Step] = []
        for step in steps:
            awaited = {other.result for other in sweep}
            if not awaited.isdisjoint(walk(step.stage.store.exprs)):
                self._sweep(sweep)
                sweep = []
            if step.sweeps:
                sweep.append(step)
            else:
                self._settle(step, self._g.value(step.stage.store.value))
        if sweep:
            self._sweep(sweep)

    def _settle(self, step: Step, value: Value) -> None:
        g, store = self._g, step.stage.store
        g.known[step.result] = value
        if store.buffer.role != "local":
            with g.where(self._is_row & nonneg(-self._member)):
                g.store(store.buffer, store.address, value)

    def _sweep(self, steps: Sequence[Step]) -> None:
        g = self._g
        sums = [(step, step.stage.reduction) for step in steps if step.stage.reduction]
        neutrals = [identity(reduction, step.stage.store.value.dtype) for step, reduction in sums]
        stores = [step.stage.store for step in steps if step.stage.per_column]

        def visit(here: Rewriter, inside: Expr, totals: Sequence[Value]) -> list[Value]:
            terms = [
                g.value(select(inside, here(step.stage.store.value), neutral))
                for (step, _), neutral in zip(sums, neutrals, strict=True)
            ]
            placed = [store.rewritten(here) for store in stores]
            if placed and (writes := inside & self._is_row) is not TRUE:
                # Outside the branch, so that later stages find these values too.
                for store in placed:
                    g.value(store.value)
            if placed:
                with g.where(writes):
                    g.store_all(placed)
            return [
                g.combine(kind, total, term)
                for (_, kind), total, term in zip(sums, totals, terms, strict=True)
            ]

        width = self._columns.width if self._columns.width > 1 else None
        totals = [g.broadcast(g.value(neutral), width) for neutral in neutrals]
        if self._held is None:
            turn = g.variable("turn", self._turns)

            def turns(start: Index, stop: Index | None, before: list[Value]) -> list[Value]:
                return g.fold(
                    turn, before, lambda carried: visit(*self._turn(turn.index), carried), start, stop
                )

            totals = fold_in_blocks(g, [kind for _, kind in sums], totals, self._turns, turns)
        for here, inside in self._held or ():
            totals = visit(here, inside, totals)
        for (step, reduction), total in zip(sums, totals, strict=True):
            own = reduce(partial(g.combine, reduction), g.elements(total))
            self._settle(step, reduce_across(g, reduction, [own], self._size, self._stride)[0])
