"""Torch primitives -> generated kernels, and a stream program that launches them.

Values of a half type are computed in f32, and need not be rounded between fused operations.
"""

import gc
import sys

from iree.compiler import ir

from .._base.report import Report, Rewrite
from . import torch_ir
from .codegen.backend import Backend
from .host.module import write_module
from .loops.nodes import Node
from .loops.program import Program
from .lowering.function import lower_function
from .rewrite import Pass
from .schedule.steps import schedule

NAME = "generate-kernels"
# Expressions are rewritten recursively, and an unrolled window makes a deep one.
_RECURSION_LIMIT = 20_000
# Scheduling makes many small objects, and Python's default would search them for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def generate_kernels(backend: Backend, skip: tuple[str, ...] = (), profile: bool = False) -> Pass:
    def run(module: ir.Module, report: Report) -> None:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        programs = [lower_function(function) for function in torch_ir.functions(module)]
        _share_state(programs)
        for program in programs:

            def record(step: str, node: Node, reason: str | None, function: str = program.name) -> None:
                entry = Rewrite(step, function, step.removeprefix("fuse-"), node.origins[0].location, reason)
                (report.declined if reason else report.fused).append(entry)

            schedule(program, backend, skip, record)
        _replace_contents(module, ir.Module.parse(write_module(programs, backend, profile, report)))

    return Pass(NAME, run=run, optional=False)


def _share_state(programs: list[Program]) -> None:
    """A weight that one function mutates is no constant in the others."""
    mutated = {buffer.name for program in programs for buffer in program.updates if buffer.role == "state"}
    for program in programs if mutated else ():
        for buffer in program.readers():
            if buffer.role == "weight" and buffer.name in mutated:
                buffer.role = "state"


def _replace_contents(module: ir.Module, generated: ir.Module) -> None:
    for op in list(module.body.operations):
        op.operation.erase()
    for op in list(generated.body.operations):
        module.body.append(op)
    for name in generated.operation.attributes:
        module.operation.attributes[name] = generated.operation.attributes[name]
