"""The sweeps that a Rows kernel makes over each row, and what it must keep from one to the next."""

from collections.abc import Sequence

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.expr import Expr
from ..loops.nodes import Rows, Stage
from .machine import Machine


def loads_of(stage: Stage) -> list[Expr]:
    return [found for expr in stage.store.exprs for found in expr.loads]


def in_sweep(stage: Stage) -> bool:
    return stage.per_column or stage.reduction is not None


def sweeps_of(stages: Sequence[Stage]) -> list[int]:
    """The sweep that each stage is in or, if it is done once for a row, comes before."""
    ready: dict[Buffer, int] = {}
    sweeps = []
    for stage in stages:
        sweeps.append(max((ready.get(found.buffer, 0) for found in loads_of(stage)), default=0))
        ready[stage.store.buffer] = sweeps[-1] + (stage.reduction is not None)
    return sweeps


def held_between_sweeps(node: Rows) -> list[Buffer]:
    """The private buffers that one sweep writes and a later one reads."""
    placed = list(zip(node.stages, sweeps_of(node.stages), strict=True))
    last_read: dict[Buffer, int] = {}
    for stage, sweep in sorted(placed, key=lambda pair: pair[1]):
        last_read |= {found.buffer: sweep for found in loads_of(stage)}
    made = {stage.store.buffer: sweep for stage, sweep in placed if stage.per_column}
    return [b for b, sweep in made.items() if b.role == "local" and last_read.get(b, 0) > sweep]


def overflows(node: Rows, held: Sequence[Buffer], machine: Machine) -> bool:
    """Whether scratch memory may lack room for what is `held`, of as many rows as there are lanes."""
    size, length = sum(dtypes.SIZES[buffer.dtype] for buffer in held), node.column.extent.static
    return bool(held) and (length is None or length * size * machine.lanes > machine.scratch_bytes)
