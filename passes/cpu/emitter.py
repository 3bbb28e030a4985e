"""What CPU kernels are built from: shares of the work, vectors and lane shuffles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ..codegen import division
from ..codegen.arithmetic import convert
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, volume
from ..loops.expr import Expr, cast, nonneg
from ..loops.functions import FMOD_LARGEST_QUOTIENT, fmod
from ..loops.index import (
    Index,
    Var,
    ceil_div,
    unflatten,
)
from ..loops.nodes import Store
from . import sharing
from .patterns import Run, are_interleaved, runs_of, stretch_of
from .workgroup import WorkgroupEmitter

_ENOUGH_UNITS = 48


class CpuEmitter(WorkgroupEmitter):
    def _compute(self, expr: Expr) -> Value:
        if expr.op != "fmod":
            return super()._compute(expr)

        def largest(value: Value) -> Value:
            return self.across_lanes("max", value)

        x, y = (self.wrap(self.value(operand)) for operand in expr.args)
        beyond = largest(self.value(cast(abs(x) > abs(y) * FMOD_LARGEST_QUOTIENT, "i32")))
        return self.branch(
            self.value(self.wrap(beyond) > 0),
            lambda: [division.remainder(self, x, y, largest)],
            lambda: [self.value(fmod(x, y))],
        )[0]

    @contextmanager
    def shared_run(self, loops: Sequence[Var], cycles: Index) -> Iterator[None]:
        """This workgroup's share of all of `loops`, which take about `cycles`, in no fixed order."""
        unit = self.variable("unit", volume(loops))
        self._grid = sharing.workgroups_for(unit.extent, cycles)
        with self.loop(unit) if self._grid == 1 else sharing.share(self, unit, cycles):
            for loop, index in zip(loops, unflatten(unit.index, extents_of(loops)), strict=True):
                self.known[loop] = self.index(index)
            yield

    @contextmanager
    def shared_nest(self, loops: Sequence[Var], cycles: Index) -> Iterator[None]:
        """Shares out only as many of the outer loops as it takes to do so evenly."""
        enough = (n for n in range(len(loops)) if (volume(loops[:n]).static or 0) >= _ENOUGH_UNITS)
        depth = next(enough, len(loops))
        with self.shared_run(loops[:depth], cycles), self.nest(loops[depth:]):
            yield

    def vectors(self, extent: Index, width: int, body: Callable[[Index], None]) -> None:
        """Runs `body` on each vector of positions below `extent`."""
        whole, rest = extent // width, extent % width
        step = self.variable("step", whole)
        if whole != 0:
            with self.nest([step]), self.vector(width) as lane:
                body(step.index * width + lane)
        if rest.static is None:
            with self.when(self.value(nonneg(rest - 1))), self.vector(width, rest) as lane:
                body(whole * width + lane)
        elif rest.static:
            with self.vector(min(1 << (rest.static - 1).bit_length(), width), rest) as lane:
                body(whole * width + lane)

    def one_vector(self, step: Index, extent: Index, width: int, body: Callable[[Index], None]) -> None:
        """Runs `body` on the vector number `step` of the positions below `extent`."""

        def run(active: Index | None) -> list[Value]:
            with self.vector(width, active) as lane:
                body(step * width + lane)
            return []

        if extent % width == 0 or (extent.static and ceil_div(extent, width) == 1):
            run(None if extent % width == 0 else extent)
        else:
            self.branch(
                self.value(nonneg(extent // width - 1 - step)), lambda: run(None), lambda: run(extent % width)
            )

    def read(self, buffer: Buffer, address: Index) -> Value:
        if (pattern := self._pattern(address, is_store=False)) is None:
            read = super().read
            if self.lanes is None or (stretch := stretch_of(address, self.lanes.lane)) is None:
                return read(buffer, address)
            holds, straight = stretch
            return self.branch(
                self.value(holds), lambda: [read(buffer, straight)], lambda: [read(buffer, address)]
            )[0]
        vectors = []
        for run in pattern:
            with self._lanes_of(run) as lane:
                vectors.append(super().read(buffer, run.start + lane))
        result = vectors[0]
        for run, vector in zip(pattern, vectors, strict=True):
            width = len(run.places)
            picks = [n if place is None else width + place for n, place in enumerate(run.places)]
            result = self.shuffle(result, vector, picks)
        return result

    def write(self, buffer: Buffer, address: Index, stored: Value) -> None:
        if (pattern := self._pattern(address, is_store=True)) is None:
            super().write(buffer, address, stored)
        for run in pattern or ():
            vector = self.broadcast(stored, len(run.places))
            with self._lanes_of(run) as lane:
                super().write(buffer, run.start + lane, self.shuffle(vector, vector, run.owners))

    def store_all(self, stores: Sequence[Store]) -> None:
        """Stores that fill each other's gaps become whole vectors: some processors mask stores slowly."""
        lanes = self.lanes
        if lanes is None or lanes.mask is not None or not are_interleaved(stores, lanes.lane):
            super().store_all(stores)
            return
        buffer, width, count = stores[0].buffer, lanes.width, len(stores)
        whole, *others = (self.broadcast(self.encode(v, buffer.dtype), width) for v in self.stored(stores))
        for number, other in enumerate(others, 2):
            whole = self.shuffle(whole, other, range(number * width))
        woven = self.shuffle(whole, whole, [n % count * width + n // count for n in range(count * width)])
        self._written.add(buffer.storage)
        with self.vector(count * width) as lane:
            super().write(buffer, stores[0].address - count * lanes.lane.index + lane, woven)

    def _has_fixed_lanes(self) -> bool:
        """Whether the lanes that may touch memory are just those below the lane's extent."""
        lanes = self.lanes
        assert lanes is not None
        return lanes.mask is None or (not lanes.guarded and lanes.lane.extent != lanes.width)

    def _pattern(self, address: Index, is_store: bool) -> list[Run] | None:
        if self.lanes is None or address.lookups:
            return None
        is_exact = is_store or not self._has_fixed_lanes()
        return runs_of(address, self.lanes.lane, self.lanes.width, is_exact)

    @contextmanager
    def _lanes_of(self, run: Run) -> Iterator[Index]:
        """One vector in memory, masked to what may be touched of it."""
        assert self.lanes is not None
        width, mask = self.lanes.width, None
        if not self._has_fixed_lanes() or not all(run.is_touched):
            active = self.lanes.mask if not self._has_fixed_lanes() else None
            sources = [
                owner if touched else width for owner, touched in zip(run.owners, run.is_touched, strict=True)
            ]
            mask = self.shuffle(
                active or self.constant(1, "bool", width), self.constant(0, "bool", width), sources
            )
        with self.vector(width) as lane:
            self.lanes = replace(self.lanes, mask=mask)
            yield lane

    def across_lanes(self, reduction: str, value: Value) -> Value:
        while value.width is not None and value.width > 1:
            half = value.width // 2
            low, high = (self.shuffle(value, value, range(start, start + half)) for start in (0, half))
            with self.scope():
                value = self.combine(reduction, low, high)
        return self.first_lane(value)

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """A square of vectors, by x86's shuffles: inside groups of four lanes, then between them."""
        width = len(rows)

        def grouped(a: Value, b: Value, pattern: Sequence[int]) -> Value:
            return self.shuffle(a, b, [start + lane for start in range(0, width, 4) for lane in pattern])

        result = []
        for a, b, c, d in zip(*[iter(rows)] * 4, strict=True):
            for low in (0, 2):
                pairs = [
                    grouped(x, y, (low, width + low, low + 1, width + low + 1)) for x, y in ((a, b), (c, d))
                ]
                result += [grouped(pairs[0], pairs[1], (n, n + 1, width + n, width + n + 1)) for n in (0, 2)]
        for span in (span for span in (4, 8) if span < width):
            for row in (row for row in range(width) if not row & span):
                a, b = result[row], result[row + span]
                result[row] = self.shuffle(a, b, [width + n - span if n & span else n for n in range(width)])
                result[row + span] = self.shuffle(
                    a, b, [width + n if n & span else n + span for n in range(width)]
                )
        return result

    def prefetch(self, buffer: Buffer, address: Index, level: int = 2) -> None:
        """Into that level of the cache. Any address will do: a prefetch never faults."""
        name, memref = self.memref(buffer)
        place = convert(self, self.index(address), "index")
        self.line(f"memref.prefetch {name}[{place}], read, locality<{4 - level}>, data : {memref}")
