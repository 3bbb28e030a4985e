"""One workgroup of a CPU kernel: its place in the launch, its sizes, scratch memory and loops."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

from ..codegen.arithmetic import operation, reinterpret
from ..codegen.backend import Kernel, Site
from ..codegen.emitter import Emitter
from ..codegen.limits import LIMITS
from ..codegen.writer import Value, element_type, mlir_type
from ..loops.buffer import Buffer
from ..loops.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    Symbol,
    Var,
    as_index,
    minimum,
)
from .machine import Machine
from .words import Words

_ATTRIBUTES = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"


class WorkgroupEmitter(Emitter):
    private_space = ", #iree_codegen.workgroup_local"
    has_weights_in_cache = False  # Then a product of few rows waits for its own sums, and not for memory.

    def __init__(self, machine: Machine, site: Site) -> None:
        super().__init__(LIMITS["local"])
        self.machine = machine
        self.site = site
        self.native_halves = ("f16",) if machine.has_f16 else ()
        self._grid = ONE

    def store(self, buffer: Buffer, address: Index, value: Value) -> None:
        """Only for a temporary, since x86's own rounding to bf16 makes a subnormal value zero."""
        is_vector = (value.width or 1) >= self.machine.lanes
        if (
            (buffer.dtype, buffer.storage.role) == ("bf16", "temporary")
            and is_vector
            and self.machine.has_bf16
        ):
            self._written.add(buffer.storage)
            self.write(buffer, address, reinterpret(self, self.as_bf16(value), "u16"))
        else:
            super().store(buffer, address, value)

    def as_bf16(self, value: Value) -> Value:
        """By the processor's own instruction."""
        return self.op(
            f"llvm.fptrunc {value} : {value.type} to {mlir_type('bf16', value.width)}", "bf16", value.width
        )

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

    def memref(self, buffer: Buffer) -> tuple[str, str]:
        """A view of another type is a second subspan of its storage's binding."""
        whole = super().memref(buffer)
        if not isinstance(buffer, Words):
            return whole
        memref = f"memref<{buffer.numel.static or '?'}x{element_type(buffer.dtype)}>"
        length = "" if buffer.numel.static else f"{{{self.scalar(minimum(buffer.numel, 2**31 - 1))}}}"
        binding = f"%binding{self._bound.index(buffer.storage)}[{self.constant(0)}]"
        return self.early(
            f"stream.binding.subspan {binding} : !stream.binding -> {memref}{length}", "index"
        ).name, memref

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
