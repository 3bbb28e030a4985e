"""The engine that issues each kind of instruction."""

from .cooperative.engine import CooperativeEngine
from .engines import Engine, FmaEngine, MmaEngine
from .instructions import GpuInstruction

_ENGINES: dict[str, type[Engine]] = {"fma": FmaEngine, "mma": MmaEngine, "coop": CooperativeEngine}


def engine_for(
    instruction: GpuInstruction, rows: int, columns: int, down: int, across: int, slices: int = 1
) -> Engine:
    return _ENGINES[instruction.engine](instruction, rows, columns, down, across, slices)
