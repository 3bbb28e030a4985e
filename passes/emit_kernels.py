"""Loop nests -> a kernel for each, and a program in IREE's stream dialect that launches them."""

from collections.abc import Sequence

from iree.compiler import ir

from .._base.report import Report
from .codegen.backend import Backend
from .host.module import write_module
from .loops.program import Program
from .rewrite import Emission


def emit_kernels(programs: Sequence[Program], backend: Backend, profile: bool, report: Report) -> ir.Module:
    return ir.Module.parse(write_module(programs, backend, profile, report))


PASS = Emission("emit-kernels", emit_kernels)
