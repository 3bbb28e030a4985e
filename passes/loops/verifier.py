"""The rules that hold between any two passes: of buffers, and of the order in which nodes use them."""

from collections.abc import Iterable
from typing import TypeAlias

from . import dtypes
from .buffer import Buffer
from .control import Control, is_director, problem_of_step
from .domain import same_index
from .index import Index, flatten, product
from .node_rules import Violation, is_size_of, verify_node
from .nodes import Node, Rows, Store
from .program import Program

_GIVEN = ("input", "weight", "state", "literal")


# For each node that kept its own rules, its fields at the time.
Sound: TypeAlias = dict[Node, list[object]]


def verify(program: Program, sound: Sound | None = None) -> None:
    """Raises a Violation for the first rule that is broken. `sound` spares work from one call to the next."""
    _Verifier(program, {} if sound is None else sound).run()


class _Verifier:
    def __init__(self, program: Program, sound: Sound) -> None:
        self._program, self._sound = program, sound
        self._symbols = set(program.symbols.values())
        self._producers = program.producers()
        self._checked: set[Buffer] = set()
        self._written: set[Buffer] = set()
        self._overwritten: dict[Buffer, Buffer] = {}

    def run(self) -> None:
        program = self._program
        for argument in program.arguments:
            if isinstance(argument, Buffer):
                self._buffer(argument)
            else:
                self._sizes([argument], None)
        for node in sorted(program.nodes, key=lambda node: not node.at_load):
            self._launch(node)
        for buffer, shape in program.results:
            self._read(buffer, None, after_updates=True)
            if buffer.role not in ("output", *_GIVEN[:3]) or product(shape) != buffer.numel:
                raise Violation(f"{buffer} is returned, so it must be an output of that size", None, buffer)
        for old, new in program.updates.items():
            self._buffer(old)
            self._read(new, None)
            if old.role not in ("input", "state"):
                raise Violation(f"{old} is updated, so it must be an input or state", None, old)
            if (old.dtype, old.numel) != (new.dtype, new.numel):
                raise Violation(f"{new} cannot be the new value of {old}", None, new)

    def _launch(self, launch: Node) -> None:
        """The members of a group run at once, so none sees what another writes."""
        for node in launch.members_or_self:
            state = [list(value) if isinstance(value, list) else value for value in vars(node).values()]
            if isinstance(node, Control) != is_director(self._program):
                raise Violation("a function that calls others cannot have nests of its own", node)
            if isinstance(node, Control):
                if problem := problem_of_step(node):
                    raise Violation(problem, node)
            elif self._sound.get(node) != state:
                verify_node(node, self._symbols)
                self._own_reads(node)
                self._sound[node] = state
            for buffer in node.reads:
                self._read(buffer, node)
        for node in launch.members_or_self:
            for buffer in node.writes:
                self._write(buffer, node)

    def _own_reads(self, node: Node) -> None:
        """Only a stage may read what its node writes, and then only the element that an earlier one made."""
        writes = set(node.writes)
        made: dict[Buffer, Store] = {}
        for store in node.all_stores if isinstance(node, Rows) else [None]:
            for found in node.loads if store is None else [found for e in store.exprs for found in e.loads]:
                if (buffer := found.buffer) not in writes:
                    continue
                if buffer not in made:
                    raise Violation(f"{buffer} is read before it is written", node, store)
                if not same_index(flatten(found.indices, buffer.shape), made[buffer].position):
                    raise Violation(
                        f"a stage reads another element of {buffer} than was just made", node, store
                    )
            made |= {store.buffer: store} if store else {}

    def _read(self, buffer: Buffer, node: Node | None, after_updates: bool = False) -> None:
        self._buffer(buffer)
        source = buffer
        # A copy onto its own memory needs no node.
        while source not in self._producers and source.overwrites:
            source = source.overwrites
        if source.role not in _GIVEN and source not in self._written and source.numel != 0:
            raise Violation(f"{buffer} is read before it is written", node, buffer)
        if buffer in self._overwritten and not after_updates:
            raise Violation(f"{buffer} is read after {self._overwritten[buffer]} overwrote it", node, buffer)
        if buffer.role == "local":
            raise Violation(f"{buffer} is local to the node that writes it", node, buffer)
        if node is not None and node.at_load and not buffer.is_constant:
            raise Violation(f"a node that runs at load reads {buffer}, which is no constant", node, buffer)

    def _write(self, buffer: Buffer, node: Node) -> None:
        self._buffer(buffer)
        if buffer.role in _GIVEN:
            raise Violation(f"{buffer} cannot be written, since its role is {buffer.role}", node, buffer)
        if buffer in self._written:
            raise Violation(f"{buffer} has two writers", node, buffer)
        if buffer.role != "local" and node.at_load != (buffer.role == "derived"):
            raise Violation(f"{buffer} must be derived if, and only if, it is written at load", node, buffer)
        self._written.add(buffer)
        taken = buffer.overwrites
        while taken is not None:
            self._overwritten.setdefault(taken, buffer)
            taken = taken.overwrites

    def _buffer(self, buffer: Buffer) -> None:
        if buffer not in self._checked:
            self._checked.add(buffer)
            self._sizes(buffer.shape, buffer)
            if problem := self._problem_of(buffer):
                raise Violation(f"{buffer} {problem}", None, buffer)

    def _problem_of(self, buffer: Buffer) -> str | None:
        if buffer.dtype not in dtypes.SIZES:
            return "has no known element type"
        if buffer.order is not None and sorted(buffer.order) != list(range(len(buffer.shape))):
            return "has an order that does not name each axis once"
        if buffer.role in (*_GIVEN, "output") and list(buffer.order or ()) != sorted(buffer.order or ()):
            return f"must be row-major, since its role is {buffer.role}"
        if buffer.role == "input" and not any(buffer is each for each in self._program.arguments):
            return "is an input, but no parameter"
        if buffer.role == "literal" and buffer.nbytes != len(buffer.data):
            return f"has {len(buffer.data)} bytes of data"
        if buffer.role in ("weight", "state", "derived") and buffer.numel.static is None:
            return "exists from load, so its size cannot be dynamic"
        if (taken := buffer.overwrites) is not None:
            if taken.nbytes != buffer.nbytes:
                return f"overwrites {taken}, which has another size"
            if taken.role in _GIVEN and taken not in self._program.updates:
                return f"overwrites {taken}, which the function does not update"
        return None

    def _sizes(self, sizes: Iterable[Index], buffer: Buffer | None) -> None:
        for size in sizes:
            if not is_size_of(size, self._symbols):
                raise Violation("a shape or an argument is not made of the function's sizes", None, buffer)
