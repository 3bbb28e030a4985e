"""Torch primitives -> loop nests over scalar expressions. A view becomes an index, and moves no data.

Values of a half type are computed in f32, and need not be rounded between fused operations.
"""

from iree.compiler import ir

from . import torch_ir
from .loops.control import is_director
from .loops.program import Program
from .lowering.function import lower_function
from .rewrite import Lowering
from .schedule.phases import remove_dead_code


def lower_to_loops(module: ir.Module) -> list[Program]:
    programs = [lower_function(function) for function in torch_ir.functions(module)]
    _share_state(programs)
    for program in programs:
        if not is_director(program):
            remove_dead_code(program)
    return programs


def _share_state(programs: list[Program]) -> None:
    """A weight that one function mutates is no constant in the others."""
    mutated = {buffer.name for program in programs for buffer in program.updates if buffer.role == "state"}
    for program in programs if mutated else ():
        for buffer in program.readers():
            if buffer.role == "weight" and buffer.name in mutated:
                buffer.role = "state"


PASS = Lowering("lower-to-loops", lower_to_loops)
