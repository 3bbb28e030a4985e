"""The steps of a director: a function that launches no kernel itself, but calls those that do.

A callee's tensor parameters take the `arguments` in order. Its integer parameters take the director's sizes
of the same names. No pass changes a director, and each callee is an ordinary function to all of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .buffer import Buffer
from .index import Index, Symbol, Var
from .nodes import Node
from .program import Program


@dataclass(eq=False)
class Control(Node):
    arguments: tuple[Buffer, ...]

    @property
    def loops(self) -> tuple[Var, ...]:
        return ()

    @property
    def reads(self) -> list[Buffer]:
        return list(self.arguments)

    @property
    def callees(self) -> tuple[str, ...]:
        return ()


@dataclass(eq=False)
class Measure(Control):
    """Gives each of `sizes` the value of its argument, an i64 of rank 0."""

    sizes: tuple[Index, ...]


@dataclass(eq=False)
class Call(Control):
    function: str
    results: tuple[Buffer, ...] = ()

    @property
    def writes(self) -> list[Buffer]:
        return list(self.results)

    @property
    def callees(self) -> tuple[str, ...]:
        return (self.function,)


@dataclass(eq=False)
class Branch(Call):
    """Calls `function` unless `test`, an i64 of rank 0, is zero. `sizes` are read off the results' shapes."""

    test: Buffer | None = None
    otherwise: str = ""
    sizes: tuple[Index, ...] = ()

    @property
    def reads(self) -> list[Buffer]:
        return [*self.arguments, *([self.test] if self.test else [])]

    @property
    def callees(self) -> tuple[str, ...]:
        return self.function, self.otherwise


@dataclass(eq=False)
class Loop(Control):
    """Calls `function`, which updates some of the arguments, for each `step` below `count`.

    With no count, it does so for as long as the first argument, an i64 of rank 0, is not zero.
    """

    function: str
    step: Index | None = None
    count: Index | None = None

    @property
    def callees(self) -> tuple[str, ...]:
        return (self.function,)


def is_director(program: Program) -> bool:
    return any(isinstance(node, Control) for node in program.nodes[:1])


def steps_of(programs: Sequence[Program]) -> Iterator[Control]:
    return (node for program in programs for node in program.nodes if isinstance(node, Control))


def symbol_of(size: Index | None) -> Symbol:
    assert size is not None and isinstance(size.atom, Symbol)
    return size.atom


def problem_of_step(step: Control) -> str | None:
    """What is wrong with it, whatever it calls."""
    defined = [step.step] * (step.count is not None) if isinstance(step, Loop) else getattr(step, "sizes", ())
    if not all(size is not None and isinstance(size.atom, Symbol) for size in defined):
        return "only a size's own name can be given a value"
    numbers: Sequence[Buffer | None] = ()
    match step:
        case Measure() if len(step.sizes) != len(step.arguments):
            return "a Measure needs an argument for each size"
        case Measure():
            numbers = step.arguments
        case Branch() if not all(any(size in b.shape for b in step.results) for size in step.sizes):
            return "a Branch can only define a size that one of its results has"
        case Branch():
            numbers = [step.test]
        case Loop(count=None):
            numbers = step.arguments[:1] or [None]
    is_number = all(each is not None and (each.dtype, each.shape) == ("i64", ()) for each in numbers)
    return None if is_number else "a size or a test must be read from an i64 of rank 0"


def problem_of_calls(programs: Mapping[str, Program]) -> str | None:
    """Callees come before their directors, so no function can call itself."""
    earlier: dict[str, Program] = {}
    for program in programs.values():
        for step in steps_of([program]):
            for name in step.callees:
                if (callee := earlier.get(name)) is None:
                    return f"@{program.name} calls @{name}, which is not defined before it"
                tensors = [each for each in callee.arguments if isinstance(each, Buffer)]
                given = [[each.dtype for each in buffers] for buffers in (step.arguments, step.writes)]
                if given != [[each.dtype for each in tensors], [each.dtype for each, _ in callee.results]]:
                    return f"@{program.name} calls @{name} with other arguments or results than it has"
        earlier[program.name] = program
    return None
