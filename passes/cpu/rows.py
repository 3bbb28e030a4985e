"""Reductions with the elementwise work around them, in as few sweeps over each row as they allow.

The lanes run along a row if its elements lie side by side, and otherwise across neighbouring rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Expr, Rewriter, cast
from ..loops.flat import Flattener
from ..loops.index import ONE, ZERO, Index, Var, ceil_div, flatten
from ..loops.nodes import Rows, Stage, identity
from .arrangement import accesses, arrange, is_scattered, lane_cost, operations, vector_width
from .emitter import CpuEmitter


def emit_rows(e: CpuEmitter, node: Rows) -> None:
    _RowsKernel(e, node).emit()


def _sweeps_of(stages: Sequence[Stage]) -> list[int]:
    """The sweep that each stage is in or, if it is done once for a row, comes before."""
    ready: dict[Buffer, int] = {}
    sweeps = []
    for stage in stages:
        sweeps.append(max((ready.get(found.buffer, 0) for found in _loads(stage)), default=0))
        ready[stage.store.buffer] = sweeps[-1] + (stage.reduction is not None)
    return sweeps


def _loads(stage: Stage) -> list[Expr]:
    return [found for expr in stage.store.exprs for found in expr.loads]


def _in_sweep(stage: Stage) -> bool:
    return stage.per_column or stage.reduction is not None


class _RowsKernel:
    def __init__(self, e: CpuEmitter, node: Rows) -> None:
        self._e, self._at_load = e, node.at_load
        self._sweeps = _sweeps_of(node.stages)
        flatten_access = Flattener()
        stores = [flatten_access.store(stage.store) for stage in node.stages]
        self._private = {store.buffer for store in stores if store.buffer.role == "local"}
        # Those that a later sweep reads. They keep their addresses, in case scratch memory is too small.
        self._kept = {
            stores[n].buffer
            for n, stage in enumerate(node.stages)
            for reader, sweep in zip(node.stages, self._sweeps, strict=True)
            if stage.per_column and sweep > self._sweeps[n]
            if any(found.buffer is stage.store.buffer for found in _loads(reader))
        }
        self._lane_rows = e.machine.lanes
        if not self._fits(node.column.extent):
            self._move_to_memory()
        (self._rows, self._columns), stores = arrange([[node.row], [node.column]], stores, self._private)
        self._stages = [replace(stage, store=s) for stage, s in zip(node.stages, stores, strict=True)]
        self._swept = [stage.store for stage in self._stages if _in_sweep(stage)]
        self._work = operations(self._swept)
        self._scratch: dict[Buffer, Buffer] = {}
        self._row_values: dict[Buffer, Value] = {}

    def _fits(self, length: Index) -> bool:
        size = sum(dtypes.SIZES[buffer.dtype] for buffer in self._kept & self._private)
        return (
            length.static is not None
            and length.static * size * self._lane_rows <= self._e.machine.scratch_bytes
        )

    def _move_to_memory(self) -> None:
        for buffer in self._kept & self._private:
            buffer.storage.role = "derived" if self._at_load else "temporary"
        self._private -= self._kept

    def emit(self) -> None:
        e, lanes = self._e, self._e.machine.lanes
        reduced = {stage.store.buffer for stage in self._stages if not stage.per_column}
        touched = accesses(self._swept, self._private | reduced)
        once = 8 * len(reduced) / max(volume(self._columns).example, 1)

        def cost(loop: Var) -> float:
            scattered = sum(is_scattered(access, loop) for access in touched)
            return lane_cost(loop, self._work, scattered, lanes) + (once if loop in self._columns else 0)

        inner = min(reversed([*self._rows, *self._columns]), key=cost, default=Var("one", ONE))
        cycles = volume([*self._rows, *self._columns]) * (self._work + 2) // lanes + volume(self._rows) * 16
        width = vector_width(inner.extent, lanes, self._work // (max(self._sweeps) + 1))
        if inner not in self._rows:
            self._columns = [*(loop for loop in self._columns if loop != inner), inner]
            with e.shared_nest(self._rows, cycles):
                self._emit_row(self._stages, width, None)
            return
        width = lanes if self._kept & self._private else width
        step = e.variable("step", ceil_div(inner.extent, width))

        def side_by_side(position: Index) -> None:
            rewrite = Rewriter({inner: position})
            self._emit_row(
                [stage.rewritten(rewrite) for stage in self._stages], width, position - step.index * width
            )

        with e.shared_nest([*(loop for loop in self._rows if loop != inner), step], cycles):
            e.one_vector(step.index, inner.extent, width, side_by_side)

    def _emit_row(self, stages: Sequence[Stage], width: int, lane: Index | None) -> None:
        """`lane` is given if the lanes are different rows."""
        e = self._e
        for sweep in range(max(self._sweeps) + 1):
            due = [stage for stage, own in zip(stages, self._sweeps, strict=True) if own == sweep]
            for stage in (stage for stage in due if not _in_sweep(stage)):
                self._finish_row_value(stage, self._value(stage, {}, ZERO))
            swept = [stage for stage in due if _in_sweep(stage)]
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
        if lane is None and len(loops) == 1:

            def along(column: Index, totals: list[Value]) -> list[Value]:
                rewrite = Rewriter({loops[0]: column})
                return self._step([s.rewritten(rewrite) for s in stages], totals, rewrite.index(position))

            return e.vector_fold(loops[0].extent, width, carried, along)
        if not loops:
            assert lane is not None
            with e.scope():
                return self._step(stages, carried, position * width + lane)
        return e.fold(loops[0], carried, lambda totals: self._sweep(stages, loops[1:], totals, width, lane))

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
            elif buffer in self._kept:
                size = volume(self._columns).example * self._lane_rows
                e.store(
                    self._scratch.setdefault(buffer, e.scratch(size, value.dtype)), position, made[buffer]
                )
        return updated

    def _value(self, stage: Stage, made: dict[Buffer, Value], position: Index) -> Value:
        e = self._e
        for found in _loads(stage):
            if found.buffer in made or found.buffer in self._row_values:
                e.known[found] = made.get(found.buffer) or self._row_values[found.buffer]
            elif found.buffer in self._scratch:
                e.known[found] = e.load(self._scratch[found.buffer], position)
        return e.value(stage.store.value)
