"""A loop's body takes a number of steps as its last argument, so that the host does not wait for each.

On a CPU, steps that are too short to share between threads all run inside one kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..loops.buffer import Buffer
from ..loops.control import Loop, symbol_of
from ..loops.index import Index, Symbol
from ..loops.nodes import Check
from ..loops.program import Program
from .launches import Launch, Library

_STEPS_IN_A_KERNEL = 4096
_RECORDED_STEPS = 256
# Each submission costs about as much as ten launches, and each launch in it is code in the module.
_LAUNCHES_IN_A_SUBMISSION = 48


@dataclass(frozen=True)
class Repetition:
    step: Symbol | None
    most_steps: int  # In one call of the body.
    is_in_kernel: bool = False


def in_one_kernel(library: Library, body: Program, loop: Loop) -> tuple[Launch, Repetition] | None:
    nodes = [node for node in body.nodes if not node.at_load]
    step = None if loop.count is None else symbol_of(loop.step)
    flag = next(each for each in body.arguments if isinstance(each, Buffer)) if step is None else None
    sited = library.sited(nodes, guarded=any(isinstance(node, Check) for node in nodes))
    read_step = step if step is not None and step.index in body.arguments else None
    if not nodes or (kernel := library.backend.generate_steps(sited, read_step, flag)) is None:
        return None
    return library.together(nodes, kernel), Repetition(step, _STEPS_IN_A_KERNEL, is_in_kernel=True)


def on_the_host(loop: Loop) -> Repetition | None:
    """None if the host must read the loop's test before each step."""
    return None if loop.count is None else Repetition(symbol_of(loop.step), _RECORDED_STEPS)


def batches(launches: Sequence[Launch], step: Symbol) -> list[tuple[int, list[Launch]]]:
    """The launches of several steps in a row, then those of one, each with the number of its steps."""
    count = _LAUNCHES_IN_A_SUBMISSION // max(len(launches), 1)
    several = [_later(launch, step, offset) for offset in range(count) for launch in launches]
    return [(count, several)] * (count > 1) + [(1, list(launches))]


def _later(launch: Launch, step: Symbol, offset: int) -> Launch:
    def moved(indices: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(i.replace(lambda atom: step.index + offset if atom == step else None) for i in indices)

    kernel = launch.kernel
    return replace(launch, kernel=replace(kernel, scalars=moved(kernel.scalars), grid=moved(kernel.grid)))
