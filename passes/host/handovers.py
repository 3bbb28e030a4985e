"""Memory for the large tensors that one callee hands to another, which a module keeps between calls.

Fresh memory takes a page fault for every 4 KiB, and that can cost more than the kernel that fills it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..loops.buffer import Buffer
from ..loops.control import Call, Control, is_director, steps_of
from ..loops.index import Index
from ..loops.program import Program
from .commands import POOLED_BYTES
from .workspace import take_slot


def plan_handovers(functions: Sequence[Program]) -> dict[Buffer, str]:
    """For outputs of callees, the global that holds each. Those that never live together may share one."""
    by_name = {function.name: function for function in functions}
    uses = Counter(name for step in steps_of(functions) for name in step.callees)
    homes: dict[Buffer, str] = {}
    for number, director in enumerate(filter(is_director, functions)):
        steps = list(steps_of([director]))
        escaping = _escaping(director, steps, by_name)
        last_use = {buffer: step for step in steps for buffer in (*step.writes, *step.reads)}
        sizes: list[Index] = []
        free: list[int] = []
        slots: dict[Buffer, int] = {}
        for step in steps:
            if type(step) is Call and uses[step.function] == 1:
                for result, output in _large_outputs(step, by_name[step.function]).items():
                    if result not in escaping:
                        slots[result] = take_slot(sizes, free, result.nbytes)
                        homes[output] = f"__handed.{number}.{slots[result]}"
            free += [slots.pop(buffer) for buffer in list(slots) if last_use[buffer] is step]
    return homes


def handed_bytes(homes: Mapping[Buffer, str]) -> int:
    """At the example's sizes."""
    sizes: dict[str, int] = {}
    for buffer, home in homes.items():
        sizes[home] = max(sizes.get(home, 0), buffer.nbytes.example)
    return sum(sizes.values())


def _large_outputs(step: Call, callee: Program) -> dict[Buffer, Buffer]:
    """The step's results that nothing else names, and the callee's outputs that they are."""
    outputs = [buffer.storage for buffer, _ in callee.results]
    return {
        result: output
        for result, output in zip(step.results, outputs, strict=True)
        if not is_director(callee)
        and output.role == "output"
        and outputs.count(output) == 1
        and (result.nbytes.static is None or result.nbytes.static >= POOLED_BYTES)
    }


def _escaping(director: Program, steps: Sequence[Control], by_name: Mapping[str, Program]) -> set[Buffer]:
    """What the director returns, and what a callee may give back to it under another name."""
    escaping = {buffer.storage for buffer, _ in director.results}
    for step in steps:
        for callee in (by_name[name] for name in step.callees if step.writes):
            if is_director(callee) or any(buffer.storage.role != "output" for buffer, _ in callee.results):
                escaping.update(step.arguments)
    return escaping
