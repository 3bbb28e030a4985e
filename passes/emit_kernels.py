"""Loop nests -> a kernel for each, and a program in IREE's stream dialect that launches them."""

from collections.abc import Sequence
from itertools import filterfalse

from iree.compiler import ir

from .._base.errors import UsageError
from .._base.report import Report
from .codegen.backend import Backend
from .host.module import write_module
from .loops.control import is_director, problem_of_calls
from .loops.program import Program
from .rewrite import Emission


def emit_kernels(programs: Sequence[Program], backend: Backend, profile: bool, report: Report) -> ir.Module:
    if problem := problem_of_calls({program.name: program for program in programs}):
        raise UsageError(problem)
    if profile and any(map(is_director, programs)):
        raise UsageError("a graph with a branch, a loop or a size that comes from data cannot be profiled")
    for program in filterfalse(is_director, programs):
        if unplanned := next((node for node in program.nodes if node.plan is None), None):
            kind = type(unplanned).__name__
            raise UsageError(
                f"@{program.name} has a {kind} with no plan: run choose-plans before emit-kernels"
            )
    return ir.Module.parse(write_module(programs, backend, profile, report))


PASS = Emission("emit-kernels", emit_kernels)
