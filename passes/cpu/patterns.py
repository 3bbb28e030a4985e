"""Accesses whose lanes lie at fixed offsets in a few runs of memory: whole vectors, and shuffles.

That is several times quicker than a gather or a scatter, for strides, reversals, repeats and interleavings.
"""

from dataclasses import dataclass
from functools import lru_cache

from ..loops.expr import Rewriter
from ..loops.index import Index, Symbol, Var, as_index

_MOST_RUNS = 4


@dataclass(frozen=True)
class Run:
    """A vector in memory."""

    start: Index
    places: list[int | None]  # For each lane, where its element is in this vector, if it is.
    is_touched: list[bool]  # For each element of this vector.

    @property
    def owners(self) -> list[int]:
        """For each element of this vector, a lane that wants it, or else any."""
        return [self.places.index(n) if n in self.places else 0 for n in range(len(self.places))]


def runs_of(address: Index, lane: Var, width: int, is_exact: bool) -> list[Run] | None:
    """If `is_exact`, only the lanes' own elements are touched. Otherwise, so are any between those."""
    varying = Index({m: c for m, c in address.terms.items() if any(lane in a.variables for a in m)})
    if varying == lane.index or varying.variables != {lane}:
        return None
    if any(isinstance(atom, Symbol) for atom in varying.nested_atoms()):
        return None
    plain = Var("lane", lane.extent)
    offsets = _evaluated(Rewriter({lane: plain.index}).index(varying), plain)
    least, greatest = min(offsets), max(offsets)
    starts: list[int] = []
    for offset in sorted(offsets):
        if not starts or offset >= starts[-1] + width:
            starts.append(max(min(offset, greatest - width + 1), least))
    if len(starts) > min(_MOST_RUNS, len(offsets) // 2) or (is_exact and len(set(offsets)) < len(offsets)):
        return None

    def run(start: int) -> Run:
        own = [o - start if start == next(s for s in starts if o < s + width) else None for o in offsets]
        is_touched = [n in own if is_exact else start + n <= greatest for n in range(width)]
        return Run(address - varying + start, [*own, *[None] * (width - len(own))], is_touched)

    return [run(start) for start in starts]


@lru_cache(maxsize=256)
def _evaluated(offset: Index, lane: Var) -> tuple[int, ...]:
    return tuple(Rewriter({lane: as_index(n)}).index(offset).example for n in range(lane.extent.example))
