"""Writes the stream dialect: resources, batches of launches, and failures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..codegen.arithmetic import convert, operation
from ..codegen.backend import THREADS, Kernel
from ..codegen.indices import IndexWriter
from ..codegen.writer import Value, element_type, names, types
from ..loops.buffer import Buffer
from ..loops.index import ONE, ZERO, Atom, Index, IndexLike, as_index, ceil_div, maximum
from ..loops.nodes import Check
from .launches import Launch, Library

DEVICE = "@__device_0"
ON = f"on(#hal.device.affinity<{DEVICE}>)"
# What every device accepts as the offset of a binding.
ALIGNMENT = 256
# A smaller result comes from malloc, which is quicker than the device's queue.
POOLED_BYTES = 128 << 10
_OUT_OF_RANGE = 11


def aligned(size: IndexLike, alignment: int = ALIGNMENT) -> Index:
    return ceil_div(size, alignment) * alignment


def quoted(text: str) -> str:
    plain = (
        chr(b) if 32 <= b < 127 and chr(b) not in '"\\' else f"\\{b:02X}"
        for b in text.encode(errors="replace")
    )
    return f'"{"".join(plain)}"'


@dataclass(frozen=True)
class Resource:
    name: str
    lifetime: str
    size: Value

    @property
    def type(self) -> str:
        return f"!stream.resource<{self.lifetime}>"

    @property
    def sized(self) -> str:
        return f"{self.type}{{{self.size}}}"


@dataclass(frozen=True)
class Place:
    resource: Resource
    offset: Index = ZERO


@dataclass(frozen=True)
class Global:
    """A resource that lives as long as the module."""

    name: str
    lifetime: str
    size: int
    zeroed: bool = False

    @property
    def declaration(self) -> str:
        return f"util.global private @{self.name} : !stream.resource<{self.lifetime}>"


STAGING = Global("__status", "staging", 4)


class CommandWriter(IndexWriter):
    def __init__(self, library: Library) -> None:
        super().__init__()
        self.library = library

    def leaf(self, atom: Atom) -> Value:
        if atom != THREADS:
            raise KeyError(atom)
        return self._count_of(THREADS.index)

    def _count_of(self, count: Index) -> Value:
        name = self.library.fixed_counts.get(count)
        return (
            self.early(f"util.global.load immutable @{name} : index", "index") if name else self.index(count)
        )

    def named(self, text: str) -> str:
        return self.op(text, "index").name

    def length(self, buffer: Buffer) -> Index:
        """GPU kernels may address memory in whole words, and their bindings may not be empty."""
        is_cpu = self.library.backend.device == "local"
        return buffer.nbytes if is_cpu else maximum(aligned(buffer.nbytes, 4), 4)

    def _room_for(self, size: IndexLike) -> Value:
        """On CUDA, LLVM may widen the last load from a tensor to a whole vector."""
        is_cuda = self.library.backend.device == "cuda"
        return self.index(maximum(aligned(as_index(size), 16) if is_cuda else size, 4))

    def allocate(self, lifetime: str, size: IndexLike) -> Resource:
        resource = Resource(self.fresh(), lifetime, self._room_for(size))
        self.line(f"{resource.name} = stream.resource.alloc uninitialized {ON} : {resource.sized}")
        return resource

    def zeroed(self, resource: Resource) -> Resource:
        span = f"%captured[{self.constant(0)} for {resource.size}]"
        fill = f"stream.cmd.fill {self.constant(0, 'i32')}, {span} : i32 -> {resource.sized}"
        done = self.named(
            f"stream.cmd.execute once {ON} with({resource.name} as %captured: {resource.sized})"
            f" {{\n{fill}\n}} => !stream.timepoint"
        )
        return self.wait(done, [resource])[0]

    def allocate_pooled(self, size: Index) -> tuple[Resource, str]:
        """Memory that earlier results gave back, and so needs no page faults; and when it is ready."""
        resource, ready = Resource(self.fresh(), "external", self._room_for(size)), self.fresh()
        allocation = f"stream.resource.alloca uninitialized {ON} : {resource.sized} => !stream.timepoint"
        self.line(f"{resource.name}, {ready} = {allocation}")
        return resource, ready

    def load_global(self, stored: Global) -> Resource:
        name = self.pure(
            f"util.global.load immutable @{stored.name} : !stream.resource<{stored.lifetime}>", "index"
        ).name
        return Resource(name, stored.lifetime, self.constant(stored.size))

    def store_global(self, name: str, resource: Resource) -> None:
        self.line(f"util.global.store {resource.name}, @{name} : {resource.type}")

    def tensor_type(self, shape: Sequence[Index], dtype: str) -> str:
        dims = "".join(f"{'?' if size.static is None else size.static}x" for size in shape)
        dynamic = ", ".join(self.index(size).name for size in shape if size.static is None)
        return f"tensor<{dims}{element_type(dtype)}>" + (f"{{{dynamic}}}" if dynamic else "")

    def export(self, resource: Resource, shape: Sequence[IndexLike], dtype: str) -> str:
        tensor = self.tensor_type([as_index(size) for size in shape], dtype)
        return self.named(
            f"stream.tensor.export {ON} {resource.name} : {tensor} in {resource.sized} -> !hal.buffer_view"
        )

    def wait(self, done: str, resources: Sequence[Resource]) -> list[Resource]:
        """Blocks until `done`. IREE 3.14 drops work whose resources nothing then uses, hence the barrier."""
        waited, kept = self.fresh(), self.fresh()
        count, sized = len(resources), ", ".join(resource.sized for resource in resources)
        listed = ", ".join(resource.name for resource in resources)
        self.line(f"{waited}:{count} = stream.timepoint.await sync {done} => {listed} : {sized}")
        self.line(f"{kept} = util.optimization_barrier {waited}#0 : {resources[0].type}")
        return [Resource(f"{waited}#{n}", r.lifetime, r.size) for n, r in enumerate(resources)]

    def join(self, timepoints: Sequence[str]) -> str:
        return self.named(f"stream.timepoint.join max({', '.join(timepoints)}) => !stream.timepoint")

    def fail_if(self, failed: Value, message: str) -> None:
        # Not a status chosen by `failed`: IREE 3.14 rejects one that folds to success.
        with self.when(failed):
            code = self.constant(_OUT_OF_RANGE, "i32")
            self.line(f"util.status.check_ok {code}, {quoted(f'fxkiln: {message};;')}")

    def run(
        self,
        launches: Sequence[Launch],
        place: Callable[[Buffer], Place],
        after: Sequence[str] = (),
        once: bool = False,
    ) -> None:
        """Runs the launches in order, waits for them, and fails if one of their guards did."""
        nodes = (node for launch in launches for node in launch.node.members_or_self)
        messages = [node.message for node in nodes if isinstance(node, Check)]
        captured: dict[Resource, str] = {}

        def inside(resource: Resource) -> str:
            return captured.setdefault(resource, f"%captured{len(captured)}")

        def span(buffer: Buffer) -> str:
            where = place(buffer)
            extent = f"{self.index(where.offset)} for {self.index(self.length(buffer))}"
            return f"{inside(where.resource)}[{extent}] : {where.resource.sized}"

        def fill(buffer: Buffer, number: int, word: str) -> str:
            where = place(buffer)
            extent = f"{self.index(where.offset + 4 * number)} for {self.constant(4)}"
            return (
                f"stream.cmd.fill {word}, {inside(where.resource)}[{extent}] : i32 -> {where.resource.sized}"
            )

        commands = [self._dispatch(launch, span, fill) for launch in launches]
        if messages:
            status, staging = place(self.library.status), self.load_global(STAGING)
            zero, four, offset = self.constant(0), self.constant(4), self.index(status.offset)
            word, sized = inside(status.resource), status.resource.sized
            commands = [
                fill(self.library.status, 0, self.constant(0, "i32").name),
                *commands,
                f"stream.cmd.copy {word}[{offset}], {inside(staging)}[{zero}], {four}"
                f" : {sized} -> {staging.sized}",
            ]
        awaited = f"await({self.join(after)}) => " if after else ""
        operands = ", ".join(
            f"{resource.name} as {name}: {resource.sized}" for resource, name in captured.items()
        )
        body = "\n".join(commands)
        done = self.named(
            f"stream.cmd.execute {'once ' * once}{ON} {awaited}with({operands})"
            f" {{\n{body}\n}} => !stream.timepoint"
        )
        (ready,) = self.wait(done, [staging if messages else next(iter(captured))])
        if messages:
            code = self.op(f"stream.resource.load {ready.name}[{zero}] : {ready.sized} -> i32", "i32")
            self.raise_status(code, {message: self.library.codes[message] for message in messages})

    def launch_operands(self, kernel: Kernel) -> tuple[list[Value], list[Value]]:
        """The grid and the scalars."""
        grid = [self._count_of(count) for count in (*kernel.grid, ONE, ONE)[:3]]
        for scalar in kernel.scalars if self.library.backend.device != "local" else ():
            if scalar.static is None and ("fits", scalar) not in self.known:
                self.known["fits", scalar] = operation(
                    self, "lt", self.constant(2**31 - 1), self.index(scalar)
                )
                self.fail_if(self.known["fits", scalar], "a tensor has too many elements for a GPU kernel")
        return grid, [convert(self, self.index(scalar), "i32") for scalar in kernel.scalars]

    def _dispatch(
        self, launch: Launch, span: Callable[[Buffer], str], fill: Callable[[Buffer, int, str], str]
    ) -> str:
        kernel = launch.kernel
        grid, scalars = self.launch_operands(kernel)
        fills = [fill(kernel.table, n, word.name) for n, word in enumerate(scalars)] if kernel.table else []
        operands = f"({names(scalars)} : {types(scalars)})" if scalars and not fills else ""
        bindings = ", ".join(f"{'rw' if b in kernel.written else 'ro'} {span(b)}" for b in kernel.buffers)
        dispatch = f"stream.cmd.dispatch {launch.symbol}[{names(grid)}]{operands} {{ {bindings} }}"
        return "\n".join([*fills, dispatch])

    def raise_status(self, status: Value, codes: Mapping[str, int]) -> None:
        with self.when(operation(self, "ne", status, self.constant(0, "i32"))):
            for message, code in codes.items():
                self.fail_if(operation(self, "eq", status, self.constant(code, "i32")), message)
