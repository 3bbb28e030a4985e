"""What IREE 3.14's runtime allows. Of most limits it would only tell when the module is loaded or called."""

from dataclasses import dataclass

from ..._base.errors import CompileError
from ..loops.buffer import Buffer
from ..loops.nodes import Check, Node
from ..loops.program import Program


@dataclass(frozen=True)
class Limits:
    bindings: int
    scalars: int  # Of 32 bits. A kernel with more reads them all from a table, which takes a binding.
    counters: int = 0  # Bindings that any kernel may need for itself.


# By IREE's name for the device. IREE 3.14's HAL module passes at most 32 bindings to any driver.
LIMITS = {
    # hal/local/executable_library.h. The counters divide the work, and time it.
    "local": Limits(bindings=32, scalars=64, counters=2),
    # hal/drivers/cuda/native_executable.h
    "cuda": Limits(bindings=16, scalars=64),
    # Every device has 128 bytes of push constants, of which 32 locate the table of the bindings' addresses.
    "vulkan": Limits(bindings=32, scalars=24),
}
# vm/bytecode/isa/isa.h: the registers of one function, of which each tensor takes one.
_MOST_REFERENCES = 0x3FFF


def bound_by(node: Node) -> set[Buffer]:
    """The memory that a node's kernel binds."""
    return {buffer.storage for buffer in (*node.reads, *node.writes) if buffer.role != "local"}


def operand_budget(program: Program, device: str) -> int:
    """How many buffers a node may bind, beside what its kernel may add."""
    limits = LIMITS[device]
    has_guards = any(isinstance(node, Check) for node in program.nodes)
    reads_status = has_guards and bool(program.updates)
    return limits.bindings - limits.counters - reads_status - bool(program.symbols)


def require_callable(program: Program) -> None:
    tensors = sum(isinstance(argument, Buffer) for argument in program.arguments) + len(program.results)
    require_within(tensors, _MOST_REFERENCES, "tensors as arguments and results", program.name)


def require_within(needed: int, most: int, what: str, who: str = "a kernel") -> None:
    if needed > most:
        raise CompileError(f"{who} needs {needed} {what}, and the target allows {most}")
