"""What CPU kernels are built from: shares of the work, blocks, scratch memory and lane shuffles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

from ..codegen.arithmetic import convert, operation
from ..codegen.backend import Kernel, Site
from ..codegen.emitter import Emitter
from ..codegen.limits import LIMITS
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, volume
from ..loops.expr import nonneg
from ..loops.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    Symbol,
    Var,
    as_index,
    ceil_div,
    minimum,
    unflatten,
)
from . import sharing
from .machine import Machine

_ATTRIBUTES = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_ENOUGH_UNITS = 48


class CpuEmitter(Emitter):
    private_space = ", #iree_codegen.workgroup_local"

    def __init__(self, machine: Machine, site: Site) -> None:
        super().__init__(LIMITS["local"])
        self.machine = machine
        self.site = site
        self.native_halves = ("f16",) if machine.has_f16 else ()
        self._grid = ONE

    @cached_property
    def workgroup(self) -> Index:
        return self._launch_size("id", 0)

    @cached_property
    def workgroup_count(self) -> Index:
        return self._launch_size("count", 1)

    def _launch_size(self, name: str, least: int) -> Index:
        symbol = Symbol(f"workgroup.{name}", least, 2 * least)
        self.known.maps[-1][symbol] = self.early(f"stream.dispatch.workgroup.{name}[0] : index", "index")
        return symbol.index

    @contextmanager
    def kernel(self, in_place: bool) -> Iterator[None]:
        if self.site.timeline is not None:
            with self.when(operation(self, "eq", self.index(self.workgroup), self.constant(0))):
                ticks = self.op('llvm.call_intrinsic "llvm.readcyclecounter"() : () -> i64', "i64")
                self.store(self.site.timeline, ZERO, ticks)
        with ExitStack() as stack:
            if in_place and self.site.status is not None:
                stack.enter_context(self.when(self.no_guard_failed()))
            yield

    def no_guard_failed(self) -> Value:
        assert self.site.status is not None
        return operation(self, "eq", self.load(self.site.status, ZERO), self.constant(0, "i32"))

    def finished(self, kind: str) -> Kernel:
        return self.finish(kind, [self._grid], _ATTRIBUTES)

    def size(self, value: IndexLike, example: int, least: int = 0) -> Index:
        """`value`, as a size that is fixed for as long as it is in scope."""
        value = as_index(value)
        return value if value.is_size else self.named(self.index(value), example, least)

    def named(self, value: Value, example: int, least: int) -> Index:
        symbol = Symbol(f"size{self.fresh()}", least, example)
        self.known[symbol] = value
        return symbol.index

    def block(self, position: Index, length: int, extent: Index) -> Index:
        """How many of `extent` are in the block of `length` at `position`, which counts blocks."""
        if extent % length == 0:
            return as_index(length)
        if extent.static is not None and extent.static < length:
            return extent
        return self.size(minimum(extent - position * length, length), min(length, extent.example), 1)

    def scratch(self, count: int, dtype: str) -> Buffer:
        return Buffer((as_index(count),), dtype, "local")

    def atomic(self, kind: str, buffer: Buffer, address: Index, operand: Value) -> Value:
        """Returns the old value."""
        name, memref = self.memref(buffer)
        self._written.add(buffer)
        types = f"({operand.type}, {memref}) -> {operand.type}"
        return self.op(
            f"memref.atomic_rmw {kind} {operand}, {name}[{self.index(address)}] : {types}", operand.dtype
        )

    def relax(self) -> None:
        """Leaves the core to its other hardware thread for a moment."""
        self.line(f'llvm.inline_asm has_side_effects "{self.machine.pause}", "" : () -> ()')

    @contextmanager
    def repeat(self, test: Callable[[], tuple[Value, Value]]) -> Iterator[Value]:
        """A loop that runs while the first result of `test` holds. Yields the second."""
        header = len(self.lines)
        with self.scope():
            holds, passed = test()
        inside = Value(self.fresh(), passed.dtype)
        self.lines.insert(header, f"scf.while : () -> ({passed.type}) {{")
        self.line(
            f"scf.condition({holds}) {passed} : {passed.type}\n}} do {{\n^body({inside}: {inside.type}):"
        )
        with self.scope():
            yield inside
        self.line("scf.yield\n}")

    @contextmanager
    def nest(self, loops: Sequence[Var]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.scope())
            for loop in loops:
                if loop.extent != 1:
                    stack.enter_context(self.loop(loop))
            yield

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

    def prefetch(self, buffer: Buffer, address: Index) -> None:
        """Any address will do: a prefetch never faults."""
        name, memref = self.memref(buffer)
        place = convert(self, self.index(address), "index")
        self.line(f"memref.prefetch {name}[{place}], read, locality<2>, data : {memref}")
