"""The compiler's part in tuning: lists a module's kernels with their candidates, and makes trials of them.

A trial is a function of one nest, whose buffers are all its arguments. They keep their roles, so its kernel
is the very one that the module would have.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from iree.compiler import ir

from .._base.errors import Error
from .._base.report import Report
from .._base.trials import Subject, TrialOperand
from ..passes.codegen.backend import Backend
from ..passes.codegen.fingerprint import Fingerprint
from ..passes.codegen.limits import bound_by
from ..passes.emit_kernels import emit_kernels
from ..passes.host.launches import Library
from ..passes.loops.buffer import Buffer
from ..passes.loops.expr import walk
from ..passes.loops.index import Index, Symbol, as_index
from ..passes.loops.nodes import Node, Plan
from ..passes.loops.program import Program
from ..passes.loops.text.parser import parse_unverified, statements_of
from ..passes.loops.text.printer import print_program, print_value
from . import backend, stages
from .compilation import allow_large_programs
from .given_plans import parse_plan
from .target import Options, Target

_MOST_SUBJECTS = 48
_MOST_CANDIDATES = 32
_FLOPS_PER_BYTE = 4
# A shorter kernel is launched several times in a call, or the call itself would be all that is timed.
_WORK_OF_A_CPU_CALL, _WORK_OF_A_GPU_CALL = 4 << 20, 1 << 30
_MOST_REPEATS = 8
# A CPU would find larger weights in its cache at a second launch, as it does not in a model.
_MOST_REPEATED_WEIGHT_BYTES = 64 << 10
# Plans differ in the order of their sums, and so by a few roundings in the narrowest type.
_TOLERANCES = {"bf16": 2e-2, "f16": 4e-3, "f32": 1e-4, "f64": 1e-11}


def subjects(programs: Sequence[Program], target: Target, options: Options) -> list[Subject]:
    """Of programs whose plans have been chosen, the kernels that have a choice and seem to do most work."""
    own = backend(target, options)
    alike: dict[str, list[Node]] = {}
    for node in (node for program in programs for node in program.nodes):
        if not node.at_load and node.plan is not None and fields(node.plan):
            alike.setdefault(Fingerprint(replace(node, plan=None)).digest, []).append(node)
    library = Library(own)
    dispatches = {key: library.launch(nodes[0], False).describe("") for key, nodes in alike.items()}
    work = {key: each.bytes_moved + each.flops // _FLOPS_PER_BYTE for key, each in dispatches.items()}
    ranked = sorted((key for key in alike if work[key]), key=lambda key: -work[key] * len(alike[key]))
    return [
        _subject(key, dispatches[key].kind, alike[key], work[key], own, options)
        for key in ranked[:_MOST_SUBJECTS]
    ]


def _subject(key: str, kind: str, nodes: list[Node], work: int, own: Backend, options: Options) -> Subject:
    node, default = replace(nodes[0], plan=None), nodes[0].plan
    program = _alone(node)
    symbols = list(program.symbols.values())
    examples = tuple(symbol.example for symbol in symbols)
    # Odd, to leave partial tiles; and smaller, since nothing here says how large a size may be.
    smaller = tuple(max(min(s.example * 2 // 3 | 1, s.example), s.minimum) for s in symbols)
    sizes = tuple(dict.fromkeys([examples, smaller]))
    written, limits = {buffer.storage for buffer in node.writes}, _index_limits(node)
    buffers = _operands(node)
    operands = tuple(
        TrialOperand(
            buffer.dtype,
            tuple(_shape_at(buffer, dict(zip(symbols, values, strict=True))) for values in sizes),
            buffer in written,
            buffer.is_constant,
            limits.get(buffer, 0),
            buffer.data.hex(),
        )
        for buffer in buffers
    )
    is_cpu = own.device == "local"
    repeats = min(max((_WORK_OF_A_CPU_CALL if is_cpu else _WORK_OF_A_GPU_CALL) // work, 1), _MOST_REPEATS)
    if is_cpu and sum(b.nbytes.example for b in buffers if b.is_constant) > _MOST_REPEATED_WEIGHT_BYTES:
        repeats = 1
    plans = dict.fromkeys([default, *itertools.islice(own.candidates(node), _MOST_CANDIDATES)])
    listed, text = tuple(map(print_value, plans)), print_program(program)
    return Subject(
        key, kind, len(nodes), work, repeats, _tolerance(node, options), sizes, operands, listed, text
    )


def _alone(node: Node) -> Program:
    return Program(
        "trial", symbols={symbol.name: symbol for symbol in Fingerprint(node).symbols}, nodes=[node]
    )


def _operands(node: Node) -> list[Buffer]:
    bound = bound_by(node)
    return [buffer for buffer in Fingerprint(node).buffers if buffer in bound]


def _shape_at(buffer: Buffer, values: dict[Symbol, int]) -> tuple[int, ...]:
    def known(atom: Any) -> Index | None:
        return as_index(values[atom]) if atom in values else None

    return tuple(max(size.replace(known).example, 0) for size in buffer.shape)


def _index_limits(node: Node) -> dict[Buffer, int]:
    limits: dict[Buffer, int] = {}
    indices = [index for store in node.all_stores for index in store.indices]
    for index in [*indices, *(index for expr in walk(node.exprs) for index in expr.indices)]:
        for atom in index.lookups:
            limits |= {found.buffer.storage: atom.extent.example for found in atom.value.loads}
    return limits


def _tolerance(node: Node, options: Options) -> float:
    exprs = list(walk([*node.exprs, *(store.target for store in node.all_stores)]))
    types = {expr.buffer.dtype if expr.op == "load" else expr.dtype for expr in exprs}
    types |= {expr.detail for expr in exprs if expr.op == "round_to"}
    types |= {getattr(member, "operand_dtype", "") for member in node.members_or_self}
    types |= {"f16"} if options.tf32 and node.flops else set()
    return max((_TOLERANCES[name] for name in types if name in _TOLERANCES), default=0.0)


def _parsed(subject: Subject, target: Target) -> Program:
    allow_large_programs()
    stages.passes_of(target.kind)  # Imports the back end's kinds of nest and plan.
    return parse_unverified(statements_of(subject.text)[0])


def trial_module(trials: Sequence[tuple[Subject, str]], target: Target, options: Options) -> ir.Module:
    """The trial of each subject and plan is called `trial0`, `trial1` and so on."""
    alone = {subject: _parsed(subject, target) for subject in dict.fromkeys(each for each, _ in trials)}
    programs = []
    for number, (subject, plan) in enumerate(trials):
        symbols, (node,) = alone[subject].symbols, alone[subject].nodes
        arguments: list[Buffer | Index] = [*(symbol.index for symbol in symbols.values()), *_operands(node)]
        planned = replace(node, plan=parse_plan(plan))
        programs.append(Program(f"trial{number}", arguments, symbols=symbols, nodes=[planned]))
        if subject.repeats > 1:
            programs.append(
                replace(programs[-1], name=f"trial{number}_timed", nodes=[planned] * subject.repeats)
            )
    return emit_kernels(programs, backend(target, options), False, Report())


def neighbours(subject: Subject, plans: Sequence[str], target: Target, options: Options) -> list[str]:
    """Plans that work, and differ from the first in one field: as another of `plans` has it, or by a step."""
    own, (node,) = backend(target, options), _parsed(subject, target).nodes
    best, *others = map(parse_plan, plans)
    found = []
    for plan in dict.fromkeys(_edits(best, others)):
        with contextlib.suppress(Error):
            own.check_plan(replace(node, plan=plan))
            found.append(print_value(plan))
    return found


def _edits(plan: Plan, others: Sequence[Plan]) -> Iterator[Plan]:
    values = {item.name: getattr(plan, item.name) for item in fields(plan)}
    for other in (other for other in others if type(other) is type(plan)):
        yield from (replace(plan, **{name: getattr(other, name)}) for name in values)
    for name, value in values.items():
        steps = [not value] if type(value) is bool else [value * 2, value // 2] if type(value) is int else []
        yield from (replace(plan, **{name: step}) for step in steps)
