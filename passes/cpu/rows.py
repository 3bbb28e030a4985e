"""Reductions with the elementwise work around them, in as few sweeps over each row as they allow."""

from collections.abc import Sequence

from ..codegen.long_sums import fold_in_blocks
from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Rewriter, cast
from ..loops.index import ZERO, Index, Var, ceil_div, flatten
from ..loops.nodes import Stage, identity
from .emitter import CpuEmitter
from .plans import CpuRowsPlan
from .rows_plan import RowsPlanner
from .sweeps import in_sweep, loads_of


def emit_rows(e: CpuEmitter, nest: RowsPlanner, plan: CpuRowsPlan) -> None:
    _RowsKernel(e, nest).emit(nest.loops[plan.lanes_along], plan.width)


def emit_one_row(e: CpuEmitter, nest: RowsPlanner, plan: CpuRowsPlan) -> None:
    """A step inside another kernel, for a nest of one row."""
    with e.scope():
        _RowsKernel(e, nest).along_columns(nest.loops[plan.lanes_along], plan.width)


class _RowsKernel:
    def __init__(self, e: CpuEmitter, nest: RowsPlanner) -> None:
        self._e, self._rows, self._columns = e, nest.rows, nest.columns
        self._stages, self._sweeps, self._work = nest.stages, nest.sweeps, nest.work
        self._private, self._held = nest.private, nest.held
        self._scratch: dict[Buffer, Buffer] = {}
        self._row_values: dict[Buffer, Value] = {}

    def emit(self, inner: Var, width: int) -> None:
        e, lanes = self._e, self._e.machine.lanes
        cycles = volume([*self._rows, *self._columns]) * (self._work + 2) // lanes + volume(self._rows) * 16
        if inner not in self._rows:
            with e.shared_nest(self._rows, cycles):
                self.along_columns(inner, width)
            return
        step = e.variable("step", ceil_div(inner.extent, width))

        def side_by_side(position: Index) -> None:
            rewrite = Rewriter({inner: position})
            self._emit_row(
                [stage.rewritten(rewrite) for stage in self._stages], width, position - step.index * width
            )

        with e.shared_nest([*(loop for loop in self._rows if loop != inner), step], cycles):
            e.one_vector(step.index, inner.extent, width, side_by_side)

    def along_columns(self, inner: Var, width: int) -> None:
        self._columns = [*(loop for loop in self._columns if loop != inner), inner]
        self._emit_row(self._stages, width, None)

    def _emit_row(self, stages: Sequence[Stage], width: int, lane: Index | None) -> None:
        """`lane` is given if the lanes are different rows."""
        e = self._e
        for sweep in range(max(self._sweeps) + 1):
            due = [stage for stage, own in zip(stages, self._sweeps, strict=True) if own == sweep]
            for stage in (stage for stage in due if not in_sweep(stage)):
                self._finish_row_value(stage, self._value(stage, {}, ZERO))
            swept = [stage for stage in due if in_sweep(stage)]
            reductions = [stage for stage in swept if stage.reduction]
            starts = [
                e.value(identity(stage.reduction or "", stage.store.value.dtype)) for stage in reductions
            ]
            carried = [e.broadcast(start, width) for start in starts]
            totals = self._sweep(swept, self._columns, carried, width, lane) if swept else []
            for stage, total in zip(reductions, totals, strict=True):
                assert stage.reduction is not None
                self._finish_row_value(
                    stage, e.across_lanes(stage.reduction, total) if lane is None else total
                )

    def _finish_row_value(self, stage: Stage, value: Value) -> None:
        self._row_values[stage.store.buffer] = self._as_stored(stage, value)
        if stage.store.buffer not in self._private:
            self._e.store(stage.store.buffer, stage.store.address, value)

    def _as_stored(self, stage: Stage, value: Value) -> Value:
        """Rounded, so that a maximum is equal to the element that a later sweep reads back."""
        dtype = stage.store.buffer.dtype
        return self._e.value(cast(self._e.wrap(value), dtype)) if dtypes.is_half(dtype) else value

    def _sweep(
        self,
        stages: Sequence[Stage],
        loops: Sequence[Var],
        carried: list[Value],
        width: int,
        lane: Index | None,
    ) -> list[Value]:
        e, position = self._e, flatten(indices_of(self._columns), extents_of(self._columns))
        reductions = [stage.reduction for stage in stages if stage.reduction]
        if lane is None and len(loops) == 1:

            def along(column: Index, totals: list[Value]) -> list[Value]:
                rewrite = Rewriter({loops[0]: column})
                return self._step([s.rewritten(rewrite) for s in stages], totals, rewrite.index(position))

            def vectors(start: Index, stop: Index | None, totals: list[Value]) -> list[Value]:
                return e.vector_fold(loops[0].extent, width, totals, along, start, stop)

            return fold_in_blocks(e, reductions, carried, ceil_div(loops[0].extent, width), vectors)
        if not loops:
            assert lane is not None
            with e.scope():
                return self._step(stages, carried, position * width + lane)

        def steps(start: Index, stop: Index | None, totals: list[Value]) -> list[Value]:
            return e.fold(
                loops[0],
                totals,
                lambda inner: self._sweep(stages, loops[1:], inner, width, lane),
                start,
                stop,
            )

        terms = ceil_div(volume(loops[1:]), width if lane is None else 1)
        return fold_in_blocks(e, reductions, carried, loops[0].extent, steps, terms)

    def _step(self, stages: Sequence[Stage], totals: Sequence[Value], position: Index) -> list[Value]:
        e, remaining, updated = self._e, iter(totals), []
        made: dict[Buffer, Value] = {}
        for stage in stages:
            buffer, value = stage.store.buffer, self._value(stage, made, position)
            if stage.reduction:
                updated.append(e.combine(stage.reduction, next(remaining), value))
                continue
            made[buffer] = self._as_stored(stage, value)
            if buffer not in self._private:
                e.store(buffer, stage.store.address, value)
            elif buffer in self._held:
                size = volume(self._columns).example * e.machine.lanes
                e.store(
                    self._scratch.setdefault(buffer, e.scratch(size, value.dtype)), position, made[buffer]
                )
        return updated

    def _value(self, stage: Stage, made: dict[Buffer, Value], position: Index) -> Value:
        e = self._e
        for found in loads_of(stage):
            if found.buffer in made or found.buffer in self._row_values:
                e.known[found] = made.get(found.buffer) or self._row_values[found.buffer]
            elif found.buffer in self._scratch:
                e.known[found] = e.load(self._scratch[found.buffer], position)
        return e.value(stage.store.value)
