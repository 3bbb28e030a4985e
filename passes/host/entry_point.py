"""The calling convention: buffer views and integers in, a buffer view for each tensor result out.

Mutated inputs and state are written in place. An input that no kernel reads is not looked at.
"""

from collections.abc import Callable, Mapping, Sequence

from ..._base.errors import CompileError
from ..._base.sizes import solvable
from ..codegen.arithmetic import convert, operation
from ..codegen.backend import STEPS
from ..codegen.writer import Value, element_type
from ..loops.buffer import Buffer
from ..loops.index import ZERO, Index, Symbol, as_index, maximum
from ..loops.program import Program
from ..loops.text.expression_printer import ExpressionPrinter
from .commands import ON, POOLED_BYTES, CommandWriter, Global, Place, Resource, quoted
from .launches import Launch, Library
from .loading import Loader
from .repetition import Repetition, batches
from .workspace import Workspace

_LARGEST_SYMBOL = 2**31 - 1
WORKSPACE = "__workspace"
KEPT_APART = "attributes {inlining_policy = #util.inline.never}"


class EntryPoint(CommandWriter):
    spare_quarters = 0  # How much more than a call needs a workspace grows to.

    def __init__(
        self,
        library: Library,
        program: Program,
        launches: Sequence[Launch],
        repetition: Repetition | None = None,
    ) -> None:
        super().__init__(library)
        self._program = program
        self._launches = launches
        self._arguments = {f"%argument{n}": argument for n, argument in enumerate(program.arguments)}
        self._repetition = repetition
        self._arguments |= {"%steps": STEPS.index} if repetition else {}
        self._bound = {buffer for launch in launches for buffer in launch.kernel.buffers}
        self._places: dict[Buffer, Place] = {}

    def write(
        self,
        loader: Loader,
        plan: Workspace,
        workspace: Global | None,
        counters: dict[Buffer, tuple[Global, int]],
    ) -> str:
        """Without a `workspace` of a fixed size, the call grows the module's as it needs."""
        self._import_arguments()
        ready = self._allocate_results()
        self._place_temporaries(plan, workspace)
        for buffer, (stored, offset) in counters.items():
            self._places[buffer] = Place(self.load_global(stored), as_index(offset))

        def run(launches: Sequence[Launch]) -> None:
            self.run(launches, lambda b: self._places.get(b) or loader.place(self, b), ready)

        if self._launches and (step := self._counted_step):
            self._in_batches(step, batches(self._launches, step), run)
        elif self._launches:
            run(self._launches)
        return self._function(
            {
                buffer: self.export(self._places[buffer].resource, shape, buffer.dtype)
                for buffer, shape in self._outputs
            }
        )

    @property
    def _counted_step(self) -> Symbol | None:
        """Of a loop's body, if the host must repeat its launches."""
        return self._repetition.step if self._repetition and not self._repetition.is_in_kernel else None

    def _in_batches(
        self,
        step: Symbol,
        batched: Sequence[tuple[int, Sequence[Launch]]],
        run: Callable[[Sequence[Launch]], None],
    ) -> None:
        """Takes the steps as many at a time as each batch has, for as long as that many are left."""
        start, left = step.index if step in self.known else ZERO, STEPS.index
        for count, launches in batched:
            turn = self.variable("turn", left // count)
            with self.loop(turn):
                self.known[step] = self.index(start + STEPS.index - left + turn.index * count)
                run(launches)
            left = left % count

    @property
    def _outputs(self) -> list[tuple[Buffer, Sequence[Index]]]:
        """The results that are not arguments, and their shapes."""
        return [(buffer.storage, shape) for buffer, shape in self._program.results if buffer.role == "output"]

    @property
    def _parameters(self) -> list[str]:
        return [
            f"{n}: {'!hal.buffer_view' if isinstance(a, Buffer) else 'i64'}"
            for n, a in self._arguments.items()
        ]

    def _function(self, outputs: Mapping[Buffer, str]) -> str:
        views = {argument: name for name, argument in self._arguments.items()}
        results = [views.get(buffer) or outputs[buffer.storage] for buffer, _ in self._program.results]
        types = ", ".join(["!hal.buffer_view"] * len(results))
        returned = f"util.return {', '.join(results)} : {types}" if results else "util.return"
        head = f"@{quoted(self._program.name)}({', '.join(self._parameters)}) -> ({types})"
        is_callee = self._program.name in self.library.callees
        head = f"util.func private {head} {KEPT_APART}" if is_callee else f"util.func public {head}"
        return f"{head} {{\n{self.text}\n{returned}\n}}"

    def _import_arguments(self) -> None:
        self._solve_symbols()
        for name, argument in self._arguments.items():
            if isinstance(argument, Buffer) and argument in self._bound:
                self._places[argument] = Place(self._import(name, argument, argument.shape))

    def _solve_symbols(self) -> None:
        facts: list[tuple[Index, str]] = []
        for name, argument in sorted(
            self._arguments.items(), key=lambda a: isinstance(a[1], Buffer) and a[1] not in self._bound
        ):
            if isinstance(argument, Index):
                facts.append((argument, f"arith.index_cast {name} : i64 to index"))
            else:
                dimension = f"hal.buffer_view.dim<{name} : !hal.buffer_view>"
                facts += [(size, f"{dimension}[{axis}] : index") for axis, size in enumerate(argument.shape)]
        symbols = self._program.symbols | ({"__steps": STEPS} if self._repetition else {})
        printer = ExpressionPrinter({}, {symbol: name for name, symbol in symbols.items()})
        solved: set[str] = set()
        for position, name in solvable([printer.index(size) for size, _ in facts], solved):
            self._solve(symbols[name], *facts[position])
            solved.add(name)
        for size, text in facts:
            if text.startswith("arith"):
                differs = operation(self, "ne", self.pure(text, "index"), self.index(size))
                self.fail_if(differs, "an integer argument does not agree with the sizes of the others")

    def _solve(self, symbol: Symbol, size: Index, text: str) -> None:
        """Finds `symbol` from the value of `size`, which is linear in it, and which `text` computes."""
        rest = size.replace(lambda atom: ZERO if atom == symbol else None)
        factor = size.replace(lambda atom: as_index(1) if atom == symbol else None) - rest
        actual = Symbol(f"actual.{symbol.name}", -(2**62))
        self.known[actual] = self.pure(text, "index")
        sign = -1 if factor.example < 0 else 1
        value = self.known[symbol] = self.index((actual.index - rest) * sign // (factor * sign))
        self.require_in_range(symbol, convert(self, value, "i64"), symbol.name)

    def require_in_range(self, symbol: Symbol, wide: Value, described: str) -> None:
        """Kernels take sizes as 32 bits, and their indices were simplified knowing the minimum."""
        least = max(symbol.minimum, -_LARGEST_SYMBOL)
        low = operation(self, "lt", wide, self.constant(least, "i64"))
        high = operation(self, "lt", self.constant(_LARGEST_SYMBOL, "i64"), wide)
        message = f"{described} must be from {least} to {_LARGEST_SYMBOL}"
        self.fail_if(operation(self, "or", low, high), message)

    def leaf(self, atom: object) -> Value:
        if isinstance(atom, Symbol) and atom.name in self._program.symbols:
            raise CompileError(f"the size {atom.name} cannot be found from the arguments of a call")
        return super().leaf(atom)  # type: ignore[arg-type]

    def _import(self, view: str, buffer: Buffer, shape: Sequence[Index]) -> Resource:
        dims = ", ".join(self.index(size).name for size in shape)
        element = self.early(f"hal.element_type<{element_type(buffer.dtype)}> : i32", "i32")
        encoding = self.early("hal.encoding_type<dense_row_major> : i32", "i32")
        self.line(
            f"hal.buffer_view.assert<{view} : !hal.buffer_view> message({quoted(buffer.name)})"
            f" shape([{dims}]) type({element}) encoding({encoding})"
        )
        resource = Resource(self.fresh(), "external", self.index(self.length(buffer)))
        tensor = self.tensor_type(shape, buffer.dtype)
        self.line(
            f"{resource.name} = stream.tensor.import {ON} {view} : !hal.buffer_view"
            f" -> {tensor} in {resource.sized}"
        )
        return resource

    def _allocate_results(self) -> list[str]:
        ready = []
        for buffer, _ in self._outputs:
            size = self.length(buffer)
            # What one callee hands to the next is a temporary, which may be far larger than its example.
            may_be_large = size.static is None and self._program.name in self.library.callees
            if home := self.library.handovers.get(buffer):
                self._places[buffer] = Place(self._grown(home, "external", maximum(size, 1))[0])
            elif (size.example < POOLED_BYTES and not may_be_large) or not self._launches:
                self._places[buffer] = Place(self.allocate("external", size))
            else:
                resource, timepoint = self.allocate_pooled(size)
                self._places[buffer] = Place(resource)
                ready.append(timepoint)
        return ready

    def _place_temporaries(self, plan: Workspace, fixed: Global | None) -> Value | None:
        """Returns whether the call replaces the workspace, unless that is fixed."""
        starts = [ZERO]
        for slot in plan.slots:
            end = starts[-1] + slot
            if end.static is None:  # Named, or each offset would spell out all those before it.
                named = Symbol(f"slot.{len(starts)}")
                self.known[named], end = self.index(end), named.index
            starts.append(end)
        # On a GPU, an empty tensor at the very end is still bound as a word.
        needed = starts[-1] + 4 * (self.library.backend.device != "local")
        resource, grows = (
            (self.load_global(fixed), None) if fixed else self._grown(WORKSPACE, "transient", needed)
        )
        for buffer, (slot_number, offset) in plan.places.items():
            self._places[buffer] = Place(resource, starts[slot_number] + offset)
        return grows

    def _grown(self, name: str, lifetime: str, needed: Index) -> tuple[Resource, Value]:
        """The result comes out of the branch: IREE 3.14 would move a second load of the global above it."""
        size, kind = self.index(needed), f"!stream.resource<{lifetime}>"
        old, memory = self.named(f"util.global.load @{name} : {kind}"), self.fresh()
        grows = operation(self, "lt", self.op(f"util.global.load @{name}_size : index", "index"), size)
        self.line(f"{memory} = scf.if {grows} -> ({kind}) {{")
        with self.scope():
            room = needed + needed // 4 * self.spare_quarters
            grown = self.allocate(lifetime, room)
            self.store_global(name, grown)
            self.line(f"util.global.store {self.index(room)}, @{name}_size : index")
        self.line(f"scf.yield {grown.name} : {kind}\n}} else {{\nscf.yield {old} : {kind}\n}}")
        return Resource(memory, lifetime, size), grows


def growing_globals(name: str, lifetime: str) -> list[str]:
    """Declares memory that calls replace when they need more."""
    return [
        f"util.global private mutable @{name} : !stream.resource<{lifetime}>",
        f"util.global private mutable @{name}_size = 0 : index",
    ]
