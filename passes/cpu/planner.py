"""What the planners of CPU kernels that multiply have in common."""

from abc import abstractmethod
from collections.abc import Iterator

from ..codegen.planner import P, Planner
from .machine import Machine
from .tile import Tile

# The most that any CPU holds in registers.
_MOST_SUMS = 32


class TilePlanner(Planner[P]):
    def __init__(self, machine: Machine, dtype: str) -> None:
        self.machine = machine
        self.instructions = {each.name: each for each in machine.instructions_for(dtype)}

    @abstractmethod
    def scratch_bytes(self, plan: P) -> int: ...

    def unless_it_fits(self, plan: P, *tiles: Tile) -> Iterator[str]:
        if any(tile.rows * tile.vectors > _MOST_SUMS for tile in tiles):
            yield f"a tile can hold at most {_MOST_SUMS} vectors"
        needed, most = self.scratch_bytes(plan), self.machine.scratch_bytes
        # The first proposal takes more only if even its smallest blocks must.
        if needed > most and needed > self.scratch_bytes(next(self.proposals())):
            yield f"it needs {needed} bytes of scratch memory, and a thread has {most}"
