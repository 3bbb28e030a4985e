"""Reductions, norms and softmax: a team of threads takes each row through all of its stages.

A short row is read once and stays in registers. A long or dynamic one is swept once for each reduction
that a later stage waits for, and what lies between is computed again, never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.expr import TRUE, Expr, Rewriter, cast, nonneg, select, slot, walk
from ..loops.index import Index, ceil_div
from ..loops.nodes import Rows, Stage, identity
from ..schedule.layout import main_addresses
from .emitter import GpuEmitter, power_of_two
from .exchange import reduce_across
from .walk import Walk, walk_of

_THREADS = 256
_MOST_HELD_STEPS = 4


@dataclass(frozen=True)
class _Step:
    """A stage that reads no earlier stage from memory. `result` stands for a per-row value."""

    stage: Stage
    result: Expr | None

    @property
    def sweeps(self) -> bool:
        return self.stage.per_column or self.stage.reduction is not None


def _forwarded(node: Rows) -> list[_Step]:
    made: dict[Buffer, Expr] = {}
    steps = []
    for number, stage in enumerate(node.stages):
        reads = [found for expr in stage.store.exprs for found in expr.loads if found.buffer in made]
        stage = stage.rewritten(Rewriter(exprs={found: made[found.buffer] for found in reads}))
        store = stage.store
        result = None if stage.per_column else slot(f"stage{number}", store.value.dtype)
        # Rounded as memory would: another kernel may compare the stored value with a maximum found here.
        made[store.buffer] = cast(store.value if result is None else result, store.buffer.dtype)
        if result is not None or store.buffer.role != "local":
            steps.append(_Step(stage, result))
    return steps


def _shape_team(g: GpuEmitter, rows: Walk, columns: Walk) -> tuple[int, int, bool]:
    """Threads for a row, rows in a workgroup, and whether neighbouring threads take neighbouring rows."""
    count, length = rows.steps.example, columns.steps.example
    idle = g.device.processors * 1024 // max(count, 1)
    if rows.stride == 1 and columns.stride > 1:
        together = min(power_of_two(count), 32 if count >= 16 * g.device.processors else 8)
        team = min(power_of_two(min(idle, length // 4)), _THREADS // together)
        return team, max(together, min(_THREADS // team, power_of_two(count)), 32 // team), True
    team = power_of_two(max(-(-length // _MOST_HELD_STEPS), min(idle, length)))
    team = min(team, g.device.most_threads if length > _THREADS * _MOST_HELD_STEPS else _THREADS)
    together = min(_THREADS // team, power_of_two(count // g.device.processors))
    return team, max(together, 64 // team, 1), False


def generate_rows(g: GpuEmitter, node: Rows) -> None:
    steps = _forwarded(node)
    stores = [step.stage.store for step in steps]
    exprs = [expr for store in stores for expr in store.exprs]
    targets = [store.target for store in stores if store.buffer.role != "local"]
    accesses = [*dict.fromkeys(found for expr in (*exprs, *targets) for found in expr.loads)]
    addresses = main_addresses(accesses)
    rows = walk_of([node.row], [*exprs, *targets], addresses)
    columns = walk_of([node.column], [*map(rows.arranged, [*exprs, *targets])], addresses).vectorised()
    stores = [columns.arranged.store(rows.arranged.store(store)) for store in stores]
    team, together, by_row = _shape_team(g, rows, columns)
    if g.is_group:
        team = min(team, _THREADS)
        together = _THREADS // team
    for loop in node.loops:
        g.require_narrow(loop.extent)
    with g.workgroups(ceil_div(rows.steps, together), team * together) as workgroup:
        member, neighbour = (
            (g.thread // together, g.thread % together) if by_row else (g.thread % team, g.thread // team)
        )
        row, is_row = g.clamped(workgroup * together + neighbour, rows.steps)
        on_row = Rewriter(rows.at(row))
        placed = [
            _Step(replace(step.stage, store=store.rewritten(on_row)), step.result)
            for step, store in zip(steps, stores, strict=True)
        ]
        _Team(g, columns, team, together if by_row else 1, member, is_row).run(placed)


class _Team:
    def __init__(
        self, g: GpuEmitter, columns: Walk, size: int, stride: int, member: Index, is_row: Expr
    ) -> None:
        self._g, self._columns, self._size, self._stride = g, columns, size, stride
        self._member, self._is_row = member, is_row
        self._turns = ceil_div(columns.steps, size)
        held = self._turns.static is not None and self._turns.static <= _MOST_HELD_STEPS
        self._held = [self._turn(turn) for turn in range(self._turns.example)] if held else None

    def _turn(self, turn: Index | int) -> tuple[Rewriter, Expr]:
        column, inside = self._g.clamped(self._member + turn * self._size, self._columns.steps)
        return Rewriter(self._columns.at(column, self._g.lane(self._columns.width))), inside

    def run(self, steps: Sequence[_Step]) -> None:
        sweep: list[_Step] = []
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

    def _settle(self, step: _Step, value: Value) -> None:
        g, store = self._g, step.stage.store
        g.known[step.result] = value
        if store.buffer.role != "local":
            with g.where(self._is_row & nonneg(-self._member)):
                g.store(store.buffer, store.address, value)

    def _sweep(self, steps: Sequence[_Step]) -> None:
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
            totals = g.fold(turn, totals, lambda carried: visit(*self._turn(turn.index), carried))
        for here, inside in self._held or ():
            totals = visit(here, inside, totals)
        for (step, reduction), total in zip(sums, totals, strict=True):
            own = reduce(partial(g.combine, reduction), g.elements(total))
            self._settle(step, reduce_across(g, reduction, [own], self._size, self._stride)[0])
