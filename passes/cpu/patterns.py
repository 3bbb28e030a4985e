"""Accesses whose lanes lie at fixed offsets in a few runs of memory: whole vectors, and shuffles.

That is several times quicker than a gather or a scatter, for strides, reversals, repeats and interleavings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from ..loops.expr import TRUE, Expr, Rewriter, nonneg
from ..loops.index import ONE, ZERO, Apply, Atom, Index, Symbol, Var, as_index, product
from ..loops.nodes import Store

MOST_RUNS = 4
_FEWEST_VECTORS = 2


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
    if len(starts) > min(MOST_RUNS, len(offsets) // 2) or (is_exact and len(set(offsets)) < len(offsets)):
        return None

    def run(start: int) -> Run:
        own = [o - start if start == next(s for s in starts if o < s + width) else None for o in offsets]
        is_touched = [n in own if is_exact else start + n <= greatest for n in range(width)]
        return Run(address - varying + start, [*own, *[None] * (width - len(own))], is_touched)

    return [run(start) for start in starts]


def are_interleaved(stores: Sequence[Store], along: Var) -> bool:
    """Whether each step `along` fills the next few elements of one buffer, one with each store in turn."""
    if not 1 < len(stores) <= MOST_RUNS or stores[0].address.stride(along) != len(stores):
        return False
    first = stores[0]
    return not first.address.lookups and all(
        store.buffer is first.buffer and store.address == first.address + n for n, store in enumerate(stores)
    )


def stretch_of(address: Index, lane: Var) -> tuple[Expr, Index] | None:
    """When the lanes lie side by side, because no division in `address` carries among them; and where.

    That is so for most vectors of a tensor that is rolled, or flattened after it was sliced.
    """
    if address.lookups or address.stride(lane) is not None:
        return None
    first, holds = Rewriter({lane: ZERO}), TRUE

    def of_atom(atom: Atom) -> Index | None:
        nonlocal holds
        if not isinstance(atom, Apply):
            return ONE
        (left, right), step = atom.operands, slope(atom.operands[0])
        if lane in right.variables or step not in (0, 1):
            return None
        if step == 0:
            return ZERO
        if atom.function not in ("div", "mod") or right.example < _FEWEST_VECTORS * lane.extent.example:
            return None
        holds &= nonneg(right - lane.extent - first.index(left) % right)
        return ONE if atom.function == "mod" else ZERO

    def slope(index: Index) -> Index | None:
        total = ZERO
        for monomial, factor in index.terms.items():
            if moving := [atom for atom in monomial if lane in atom.variables]:
                if len(moving) > 1 or (step := of_atom(moving[0])) is None:
                    return None
                total += product(atom.index for atom in monomial if atom not in moving) * step * factor
        return total

    return (holds, first.index(address) + lane.index) if slope(address) == 1 else None


@lru_cache(maxsize=256)
def _evaluated(offset: Index, lane: Var) -> tuple[int, ...]:
    return tuple(Rewriter({lane: as_index(n)}).index(offset).example for n in range(lane.extent.example))
