"""What runs once, at load: reading weights and state, and computing what depends on weights alone.

A weight that is only packed passes through a scratch block, a batch at a time, and is not kept.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from ..loops.buffer import Buffer
from .commands import ALIGNMENT, ON, CommandWriter, Global, Place, Resource, aligned, quoted
from .launches import Launch

# The runtime maps a weight of this size from its file, where a smaller one is copied.
_MAPPED_BYTES = 16 << 20
_BATCH_BYTES = 64 << 20
REQUIRE = "@__require_constants"


@dataclass
class _Block:
    """Buffers side by side."""

    offsets: dict[Buffer, int] = field(default_factory=dict)
    size: int = 0

    def add(self, buffer: Buffer) -> None:
        if buffer not in self.offsets:
            self.offsets[buffer] = self.size
            self.size += aligned(max(buffer.nbytes.example, 1)).example


class Loader:
    """Takes every function's launches, then writes what loads them. Equal work is shared between them."""

    def __init__(
        self, at_load: Sequence[Launch], per_call: Sequence[Launch], state: Iterable[Buffer]
    ) -> None:
        self._canonical: dict[Buffer, Buffer] = {}
        self._by_content: dict[Hashable, Buffer] = {}
        self._homes: dict[Buffer, tuple[Global, int]] = {}
        # The homes of large weights, of all other constants, and of the state.
        self.mapped: list[Global] = []
        self.blocks: list[Global] = []
        self._states: list[Global] = []
        self.state = sorted({self._same(buffer) for buffer in state}, key=lambda buffer: buffer.name)
        launches = self._distinct(at_load)
        bound = (buffer for launch in per_call for buffer in launch.kernel.buffers if buffer.is_constant)
        kept = dict.fromkeys(map(self._same, bound))
        self._batches = self._batched(launches, kept)
        self._give_homes(kept)

    def _same(self, buffer: Buffer) -> Buffer:
        """The one buffer that stands for all those with these contents."""
        if buffer.role in ("derived", "status"):
            return self._canonical.get(buffer, buffer)
        return self._by_content.setdefault((buffer.role, buffer.name, buffer.data), buffer)

    def _inputs(self, launch: Launch) -> list[Buffer]:
        kernel = launch.kernel
        return [self._same(b) for b in kernel.buffers if b not in kernel.written and b.is_constant]

    def _distinct(self, launches: Sequence[Launch]) -> list[Launch]:
        firsts: dict[Hashable, Launch] = {}
        for launch in launches:
            kernel = launch.kernel
            first = firsts.setdefault(
                (launch.name, kernel.scalars, kernel.grid, *self._inputs(launch)), launch
            )
            for buffer, original in zip(kernel.buffers, first.kernel.buffers, strict=True):
                if buffer in kernel.written:
                    self._canonical[buffer] = original
        return list(firsts.values())

    def _batched(self, launches: Sequence[Launch], kept: dict[Buffer, None]) -> list[list[Launch]]:
        """Runs each launch just before the first that needs it. What outlives a batch is added to `kept`."""
        makers = {buffer: n for n, launch in enumerate(launches) for buffer in launch.kernel.written}
        read = {buffer for launch in launches for buffer in self._inputs(launch)}
        batches: list[list[Launch]] = []
        batch_of: dict[int, int] = {}
        size = _BATCH_BYTES

        def visit(position: int) -> int:
            if position in batch_of:
                return 0
            batch_of[position] = len(batches)
            launch, added = launches[position], 0
            for buffer in self._inputs(launch):
                added += visit(makers[buffer]) if buffer in makers else 0
                if buffer.role == "literal" or batch_of.get(makers.get(buffer, -1), len(batches)) < len(
                    batches
                ):
                    kept[buffer] = None
            batches[-1].append(launch)
            return added + sum(self._same(b).nbytes.example for b in launch.kernel.buffers)

        for position, launch in enumerate(launches):
            if read.isdisjoint(launch.kernel.written) and position not in batch_of:
                if size >= _BATCH_BYTES:
                    batches.append([])
                    size = 0
                size += visit(position)
        return batches

    def _give_homes(self, kept: Iterable[Buffer]) -> None:
        self._mapped = [b for b in kept if b.role == "weight" and b.nbytes.example >= _MAPPED_BYTES]
        for buffer in self._mapped:
            self._home(self.mapped, "constant", _Block({buffer: 0}, buffer.nbytes.example))
        for buffer in self.state:
            self._home(
                self._states, "variable", _Block({buffer: 0}, max(aligned(buffer.nbytes, 4).example, 4))
            )
        blocks = [_Block()]
        for buffer in (buffer for buffer in kept if buffer not in self._homes):
            if blocks[-1].size and blocks[-1].size + buffer.nbytes.example > _BATCH_BYTES:
                blocks.append(_Block())
            blocks[-1].add(buffer)
        for block in (block for block in blocks if block.size):
            self._home(self.blocks, "variable", block)

    def _home(self, kind: list[Global], lifetime: str, block: _Block) -> None:
        number = len(self.mapped) + len(self.blocks) + len(self._states)
        kind.append(Global(f"__stored{number}", lifetime, block.size))
        self._homes |= {buffer: (kind[-1], offset) for buffer, offset in block.offsets.items()}

    @property
    def declarations(self) -> list[str]:
        return [
            *(home.declaration for home in self._states),
            *(f"util.global private mutable {_typed(home)}" for home in (*self.mapped, *self.blocks)),
        ]

    @property
    def streamed(self) -> list[str]:
        """The weights that are only read while loading."""
        weights = (buffer for buffer in self._by_content.values() if buffer.role == "weight")
        return [buffer.name for buffer in weights if buffer not in self._mapped]

    def place(self, w: CommandWriter, buffer: Buffer) -> Place:
        home, offset = self._homes[self._same(buffer)]
        if buffer.role == "state":
            return Place(w.load_global(home))
        w.early(f"util.call {REQUIRE}() : () -> i1", "bool")
        name = w.pure(f"util.global.load {_typed(home)}", "index").name
        return Place(Resource(name, home.lifetime, w.constant(home.size)), aligned(offset))

    def write(self, w: CommandWriter) -> None:
        """The initializer's part, which is the state: each load has its own."""
        resources = {home: w.allocate(home.lifetime, home.size) for home in self._states}
        _read(w, {buffer: Place(resources[self._homes[buffer][0]]) for buffer in self.state})
        for home, resource in resources.items():
            w.store_global(home.name, resource)

    def write_mapping(self, w: CommandWriter) -> dict[Global, Resource]:
        return {self._homes[buffer][0]: _load(w, buffer) for buffer in self._mapped}

    def write_packing(self, w: CommandWriter, mapped: dict[Global, Resource]) -> dict[Global, Resource]:
        """Fills the blocks. Their gaps are zeroed, or a file of them would hold whatever the memory did."""
        filled = {home: w.zeroed(w.allocate(home.lifetime, home.size)) for home in self.blocks}
        resources = mapped | filled
        homes = {b: Place(resources[g], aligned(at)) for b, (g, at) in self._homes.items() if g in resources}
        _read(w, {buffer: place for buffer, place in homes.items() if buffer not in self._mapped})

        blocks = [_Block({w.library.status: 0}, ALIGNMENT) for _ in self._batches]
        for batch, block in zip(self._batches, blocks, strict=True):
            for buffer in (self._same(buffer) for launch in batch for buffer in launch.kernel.buffers):
                if buffer not in homes:
                    block.add(buffer)
        if blocks:
            scratch = w.allocate("transient", max(block.size for block in blocks))
        for batch, block in zip(self._batches, blocks, strict=True):
            passing = {buffer: Place(scratch, aligned(offset)) for buffer, offset in block.offsets.items()}
            _read(w, passing)
            places = homes | passing
            w.run(batch, lambda buffer, places=places: places[self._same(buffer)], once=True)  # type: ignore[misc]
        return filled


def _typed(home: Global) -> str:
    return f"@{home.name} : !stream.resource<{home.lifetime}>"


def _parameter(w: CommandWriter, buffer: Buffer) -> str:
    scope, key = (
        w.early(f"util.buffer.constant : !util.buffer = {quoted(text)}", "index")
        for text in ("model", buffer.name)
    )
    return f"{scope}::{key}[{w.constant(0, 'i64')}]"


def _load(w: CommandWriter, buffer: Buffer) -> Resource:
    resource, done = Resource(w.fresh(), "constant", w.index(buffer.nbytes)), w.fresh()
    entry = f"{_parameter(w, buffer)} : {resource.sized}"
    w.line(f"{resource.name}, {done} = stream.cmd.parameter.load {ON} {{ {entry} }} => !stream.timepoint")
    return w.wait(done, [resource])[0]


def _read(w: CommandWriter, places: dict[Buffer, Place]) -> None:
    """Fills the weights, state and literals among `places`."""
    gathers: dict[Resource, list[str]] = {}
    for buffer, place in places.items():
        resource, length, offset = place.resource, w.index(buffer.nbytes), w.index(place.offset)
        if buffer.role in ("weight", "state") and buffer.nbytes != 0:
            entry = f"{_parameter(w, buffer)} -> {resource.name}[{offset} for {length}] : {resource.sized}"
            gathers.setdefault(resource, []).append(entry)
        elif buffer.role == "literal":
            data = f'dense<"0x{buffer.data.hex()}"> : vector<{len(buffer.data)}xi8>'
            source = w.named(f"util.buffer.constant <alignment = 64> : !util.buffer = {data}")
            whole = f"{source}[{w.constant(0)} for {length}] : !util.buffer{{{length}}}"
            file = w.named(f"stream.file.constant {ON} {whole} -> !stream.file")
            transfer = f"{file}[{w.constant(0, 'i64')}], {resource.name}[{offset}], {length}"
            read = (
                f"stream.file.read {ON} : {transfer} : !stream.file -> {resource.sized} => !stream.timepoint"
            )
            w.wait(w.named(read), [resource])
    for resource, entries in gathers.items():
        gather = f"stream.cmd.parameter.gather {ON} {{ {', '.join(entries)} }} => !stream.timepoint"
        w.wait(w.named(gather), [resource])
