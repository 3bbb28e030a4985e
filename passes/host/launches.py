"""Kernel launches, and the executables that hold each distinct kernel once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from ..._base.report import Dispatch
from ..codegen.backend import THREADS, Backend, Kernel, Site
from ..codegen.likeness import Likeness
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.index import ONE, Symbol, Var, as_index
from ..loops.nodes import Check, Compound, Node

# Executables are compiled side by side, but each also costs a run of the linker.
_MOST_CPU_EXECUTABLES = 4
_CHARACTERS_PER_CPU_EXECUTABLE = 100_000


@dataclass(frozen=True)
class Launch:
    node: Node
    kernel: Kernel
    name: str
    symbol: str

    def describe(self, function: str) -> Dispatch:
        node = self.node
        touched: dict[tuple[Buffer, bool], int] = {}
        for is_store, accesses in enumerate([node.loads, [store.target for store in node.all_stores]]):
            for access in accesses:
                if access.op == "load" and access.buffer.role != "local":
                    key = access.buffer, bool(is_store)
                    touched[key] = touched.get(key, 0) + volume(access.variables).example
        moved = sum(min(count, b.numel.example) * dtypes.SIZES[b.dtype] for (b, _), count in touched.items())
        kind, features = self.kernel.kind, self.kernel.features
        return Dispatch(function, self.name, kind, node.origins, node.flops, moved, node.at_load, features)


@dataclass(eq=False)
class _Together(Compound):
    @property
    def loops(self) -> tuple[Var, ...]:
        return ()


class Library:
    """Generates kernels, and numbers the messages of their guards."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.is_recorded = backend.device == "cuda"  # Whether entry points record their launches.
        self.status = Buffer((ONE,), "i32", "status")
        self.claims = Buffer((as_index(backend.claim_words),), "i64", "status")
        self.codes: dict[str, int] = {}
        self.callees: set[str] = set()  # The functions that only directors call.
        self.handovers: dict[Buffer, str] = {}
        # Counts that depend on the threads alone. As globals, they let IREE record a call's commands once.
        self.fixed_counts = {THREADS.index: "__threads"}
        self._symbols: dict[str, tuple[str, str]] = {}
        self._executables: list[dict[str, Kernel]] = []
        self._sizes: list[int] = []
        self._generated: dict[Hashable, tuple[Kernel | None, list[Buffer]]] = {}

    def code_of(self, node: Node) -> int:
        return self.codes.setdefault(node.message, len(self.codes) + 1) if isinstance(node, Check) else 0

    def kernel(self, node: Node, guarded: bool, timeline: Buffer | None = None) -> Kernel:
        """Without adding it to the module."""
        code = self.code_of(node)
        claims = None if node.at_load else self.claims
        site = Site(self.status if guarded else None, code, timeline, claims)
        kernel = self._generate(Likeness(node, site), lambda: self.backend.generate(node, site))
        assert kernel is not None
        return kernel

    def launch(self, node: Node, guarded: bool, timeline: Buffer | None = None) -> Launch:
        kernel = self.kernel(node, guarded, timeline)
        for count in kernel.grid:
            if {atom for atom in count.nested_atoms() if isinstance(atom, Symbol)} == {THREADS}:
                self.fixed_counts.setdefault(count, f"__count{len(self.fixed_counts)}")
        return Launch(node, kernel, *self.add(kernel))

    def sited(self, nodes: Sequence[Node], guarded: bool) -> list[tuple[Node, Site]]:
        status = self.status if guarded else None
        return [(node, Site(status, self.code_of(node), claims=self.claims)) for node in nodes]

    def together(self, nodes: Sequence[Node], kernel: Kernel) -> Launch:
        whole = _Together(list(nodes))
        for node in nodes:
            whole.inherit(node)
        return Launch(whole, kernel, *self.add(kernel))

    def chain(self, nodes: Sequence[Node], guarded: bool) -> Launch | None:
        """One launch for all the nodes, if a kernel can hold them."""
        sited = self.sited(nodes, guarded)
        kernel = self._generate(Likeness(sited), lambda: self.backend.generate_chain(sited))
        return None if kernel is None else self.together(nodes, kernel)

    def add(self, kernel: Kernel) -> tuple[str, str]:
        """Returns the kernel's name and its symbol."""
        if kernel.source not in self._symbols:
            name, place = f"{kernel.kind.replace(' ', '_')}_{len(self._symbols)}", self._next_executable()
            self._executables[place][name] = kernel
            self._sizes[place] += len(kernel.source)
            self._symbols[kernel.source] = name, f"@__kernels{place}::@{name}"
        return self._symbols[kernel.source]

    def _generate(self, likeness: Likeness, generate: Callable[[], Kernel | None]) -> Kernel | None:
        if likeness.key not in self._generated:
            self._generated[likeness.key] = generate(), list(likeness.buffers)
        kernel, originals = self._generated[likeness.key]
        if kernel is None:
            return None
        own = dict(zip(originals, likeness.buffers, strict=True))
        # What the node does not name is the kernel's own working memory.
        own |= {b: b if b is kernel.table else replace(b) for b in kernel.buffers if b not in own}
        written = frozenset(own[buffer] for buffer in kernel.written if buffer in own)
        buffers = tuple(own[buffer] for buffer in kernel.buffers)
        return replace(kernel, buffers=buffers, written=written)

    def _next_executable(self) -> int:
        if self.backend.device == "local" and self._sizes:
            smallest = min(self._sizes)
            if smallest < _CHARACTERS_PER_CPU_EXECUTABLE or len(self._sizes) == _MOST_CPU_EXECUTABLES:
                return self._sizes.index(smallest)
        self._executables.append({})
        self._sizes.append(0)
        return len(self._sizes) - 1

    @property
    def text(self) -> str:
        lines = []
        # IREE 3.14 compiles a private executable only if the stream dialect launches it.
        visibility = "public" if self.is_recorded else "private"
        for place, kernels in enumerate(self._executables):
            lines.append(f"stream.executable {visibility} @__kernels{place} {{")
            lines += [
                f"stream.executable.export public @{name} workgroups(%x: index, %y: index, %z: index)"
                " -> (index, index, index) { stream.return %x, %y, %z : index, index, index }"
                + (_layout(kernel) if self.is_recorded else "")
                for name, kernel in kernels.items()
            ]
            lines += ["builtin.module {", *(f"func.func @{n}{k.source}" for n, k in kernels.items()), "}}"]
        return "\n".join(lines)


def _layout(kernel: Kernel) -> str:
    """IREE 3.14 learns which bindings are only read from the stream dialect's launches, and no others."""
    bindings = ", ".join(
        f"#hal.pipeline.binding<storage_buffer{'' if buffer in kernel.written else ', ReadOnly'}>"
        for buffer in kernel.buffers
    )
    constants = 0 if kernel.table else len(kernel.scalars)
    layout = f"#hal.pipeline.layout<constants = {constants}, bindings = [{bindings}]>"
    return f" attributes {{hal.interface.layout = {layout}}}"
