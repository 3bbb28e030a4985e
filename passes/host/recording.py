"""Entry points that record their launches, so that the runtime can keep them as a CUDA graph.

IREE 3.14 never reuses a graph that comes from the stream dialect, so these are in the HAL dialect. Beside
`NAME`, which IREE's own tools call, a module has:

- `NAME.record(commands, status, arguments..., results...)`, which appends the launches of one call, and
  returns 1 if it had to replace the workspace;
- `__begin(as_graph)`, which makes `commands`, and `__barrier(commands)`;
- `__raise(code)`, which fails with the message of the guard that left `code` in `status`.
"""

from collections.abc import Mapping, Sequence

from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value, names
from ..loops.buffer import Buffer
from ..loops.index import ZERO, Index
from .commands import DEVICE, STAGING, CommandWriter, Global, Place, Resource, quoted
from .entry_point import KEPT_APART, EntryPoint
from .launches import Launch, Library
from .loading import Loader
from .workspace import Workspace

COMMANDS = "%commands: !hal.command_buffer"
# The status word of calls that do not come through the runtime, which brings its own.
OWN_STATUS = Global("__guard", "variable", 4)
_MOST_BETWEEN_BARRIERS = 32  # In a graph of IREE 3.14.
_INTO = "<%commands : !hal.command_buffer>"
_BARRIER = (
    f'hal.command_buffer.execution_barrier{_INTO} source("Dispatch|Transfer|CommandRetire")'
    ' target("CommandIssue|Dispatch|Transfer") flags("None")'
)


class HalWriter(CommandWriter):
    """Appends to the command buffer `%commands`."""

    @property
    def device(self) -> str:
        return f"{self.early(f'util.global.load immutable {DEVICE} : !hal.device', 'index')} : !hal.device"

    def buffer_of(self, resource: Resource) -> str:
        tensor = f"tensor<?xi8>{{{resource.size}}}"
        exported = f"stream.tensor.export {resource.name} : {tensor} in {resource.sized} -> !hal.buffer"
        return f"{self.pure(exported, 'index')} : !hal.buffer"

    def begin(self, as_graph: Value) -> None:
        """IREE 3.14 launches kernels one by one from a command buffer that has room for a binding table."""
        capacity = operation(self, "sub", self.constant(1), convert(self, as_graph, "index"))
        self.line(
            f'%commands = hal.command_buffer.create device({self.device}) mode("None")'
            f' categories("Transfer|Dispatch") affinity({self.constant(-1, "i64")}) bindings({capacity})'
            " : !hal.command_buffer"
        )

    def fill(self, place: Place, words: Sequence[Value]) -> None:
        for number, word in enumerate(words):
            span = names([self.index(place.offset + 4 * number), self.constant(4)])
            self.line(
                f"hal.command_buffer.fill_buffer{_INTO} target({self.buffer_of(place.resource)})[{span}]"
                f' pattern({word} : i32) flags("None")'
            )
            if (number + 1) % _MOST_BETWEEN_BARRIERS == 0 or number + 1 == len(words):
                self.line(_BARRIER)

    def dispatch(
        self, symbol: str, grid: Sequence[Value], scalars: Sequence[Value], bindings: Sequence[str]
    ) -> None:
        executable, name = symbol.split("::")
        loaded = self.early(
            f"hal.executable.lookup device({self.device}) executable({executable}) : !hal.executable", "index"
        )
        target = f"target({loaded} : !hal.executable)"
        function = self.early(
            f"hal.executable.lookup.function {target} function({executable}::@cuda_nvptx_fb::{name}) : i64",
            "i64",
        )
        constants = f" constants([{names(scalars)}])" if scalars else ""
        self.line(
            f"hal.command_buffer.dispatch{_INTO} {target}[{function}] workgroups([{names(grid)}]){constants}"
            f' bindings([{", ".join(bindings)}]) flags("None")'
        )
        self.line(_BARRIER)


class RecordedEntryPoint(EntryPoint, HalWriter):
    # Sizes often grow from call to call, and a new workspace ends every graph that used the old one.
    spare_quarters = 1

    def length(self, buffer: Buffer) -> Index:
        """Another library's tensor has exactly its bytes."""
        return buffer.nbytes if buffer.storage.role in ("input", "output") else super().length(buffer)

    def write(
        self,
        loader: Loader,
        plan: Workspace,
        workspace: Global | None,
        counters: dict[Buffer, tuple[Global, int]],
    ) -> str:
        recorder = RecordedEntryPoint(self.library, self._program, self._launches, self._repetition)
        return f"{recorder._write_recorder(loader, plan, workspace)}\n{self._write_caller()}"

    @property
    def _recorder(self) -> str:
        return f"@{quoted(f'{self._program.name}.record')}"

    def _write_recorder(self, loader: Loader, plan: Workspace, workspace: Global | None) -> str:
        self._import_arguments()
        results = {f"%result{n}": output for n, output in enumerate(self._outputs)}
        for name, (buffer, shape) in results.items():
            self._places[buffer] = Place(self._import(name, buffer, shape))
        replaced = self._place_temporaries(plan, workspace) or self.constant(False, "bool")
        status = self.library.status
        self._places[status] = Place(self._import("%status", status, status.shape))
        if step := self._counted_step:
            self._in_batches(step, [(1, self._launches)], lambda launches: self._record(launches, loader))
        else:
            self._record(self._launches, loader)
        self.line(f"util.return {convert(self, replaced, 'i32')} : i32")
        views = [f"{name}: !hal.buffer_view" for name in ("%status", *results)]
        parameters = ", ".join([COMMANDS, views[0], *self._parameters, *views[1:]])
        return f"util.func public {self._recorder}({parameters}) -> i32 {KEPT_APART} {{\n{self.text}\n}}"

    def _record(self, launches: Sequence[Launch], loader: Loader) -> None:
        for launch in launches:
            bindings = []
            for buffer in launch.kernel.buffers:
                place = self._places.get(buffer) or loader.place(self, buffer)
                span = names([self.index(place.offset), self.index(self.length(buffer))])
                bindings.append(f"({self.buffer_of(place.resource)})[{span}]")
            grid, scalars = self.launch_operands(launch.kernel)
            if table := launch.kernel.table:
                self.fill(self._places[table], scalars)
            self.dispatch(launch.symbol, grid, [] if table else scalars, bindings)

    def _write_caller(self) -> str:
        self._solve_symbols()
        outputs = {
            buffer: self.export(self.allocate("external", self.length(buffer)), shape, buffer.dtype)
            for buffer, shape in self._outputs
        }
        status, four, zero = self.load_global(OWN_STATUS), self.constant(4), self.index(ZERO)
        self.begin(zero)
        word = self.buffer_of(status)
        self.fill(Place(status), [self.constant(0, "i32")])
        views = [f"{view}: !hal.buffer_view" for view in (self.export(status, [1], "i32"), *outputs.values())]
        operands = [each.split(": ") for each in (COMMANDS, views[0], *self._parameters, *views[1:])]
        values, types = (", ".join(column) for column in zip(*operands, strict=True))
        self.op(f"util.call {self._recorder}({values}) : ({types}) -> i32", "i32")
        if self.library.codes:
            staging = self.buffer_of(self.load_global(STAGING))
            self.line(
                f"hal.command_buffer.copy_buffer{_INTO} source({word})[{zero}] target({staging})[{zero}]"
                f' length({four}) flags("None")'
            )
        self._execute()
        if self.library.codes:
            code = self.op(f"hal.buffer.load<{staging}>[{zero}] : i32", "i32")
            self.line(f"util.call @__raise({code}) : (i32) -> ()")
        return self._function(outputs)

    def _execute(self) -> None:
        fence = self.named(f'hal.fence.create device({self.device}) flags("None") : !hal.fence')
        self.line(f"hal.command_buffer.finalize{_INTO}")
        self.line(
            f"hal.device.queue.execute<{self.device}> affinity({self.constant(-1, 'i64')})"
            f' wait({self.named("util.null : !hal.fence")}) signal({fence}) commands(%commands) flags("None")'
        )
        forever = self.constant(-1, "i32")
        waited = self.op(
            f'hal.fence.await until([{fence}]) timeout_millis({forever}) flags("None") : i32', "i32"
        )
        self.line(f'util.status.check_ok {waited}, "the launches failed"')


def recording_functions(library: Library) -> list[str]:
    w = HalWriter(library)
    w.begin(Value("%as_graph", "i32"))
    begin = f"{w.text}\nutil.return %commands : !hal.command_buffer"
    return [
        f"util.func public @__begin(%as_graph: i32) -> !hal.command_buffer {{\n{begin}\n}}",
        f"util.func public @__barrier({COMMANDS}) {{\n{_BARRIER}\nutil.return\n}}",
        *([_raising(CommandWriter(library), library.codes)] if library.codes else []),
    ]


def _raising(w: CommandWriter, codes: Mapping[str, int]) -> str:
    w.raise_status(Value("%code", "i32"), codes)
    return f"util.func public @__raise(%code: i32) {{\n{w.text}\nutil.return\n}}"
