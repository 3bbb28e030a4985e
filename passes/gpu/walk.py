"""Numbers the points of a loop nest so that neighbouring threads touch neighbouring memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..loops.domain import Substitution, extents_of, merge_loops, order_loops, split_loops, step_size
from ..loops.expr import Rewriter
from ..loops.index import ZERO, Index, Var, product, unflatten
from .lanes import WIDTH, is_multiple

# Elements that fill a 32-byte sector, the least that a GPU fetches.
_SECTOR = 8


@dataclass(frozen=True)
class Walk:
    """`loops`, outermost first, cover the nest. A step takes `width` points of the last."""

    loops: list[Var]
    substitution: Substitution
    addresses: list[Index]  # In terms of `loops`; the first matters most.
    width: int = 1

    @property
    def _extents(self) -> list[Index]:
        extents = list(extents_of(self.loops))
        return [*extents[:-1], *(last // self.width for last in extents[-1:])]

    @property
    def steps(self) -> Index:
        return product(self._extents)

    @property
    def stride(self) -> int:
        """How far the main address moves along the last loop; 0 if it stays."""
        return step_size(self.addresses[0], self.loops[-1]) if self.loops and self.addresses else 0

    def at(self, step: Index, lane: Index = ZERO) -> Substitution:
        """The nest's own variables at one step."""
        digits = list(unflatten(step, self._extents))
        digits[-1:] = [last * self.width + lane for last in digits[-1:]]
        rewrite = Rewriter(dict(zip(self.loops, digits, strict=True)))
        return {variable: rewrite.index(index) for variable, index in self.substitution.items()}

    def vectorised(self) -> "Walk":
        if self.stride != 1 or not is_multiple(self.loops[-1].extent, WIDTH):
            return self
        return Walk(self.loops, self.substitution, self.addresses, WIDTH)

    def crossed(self) -> "Walk":
        """For a transposition: runs of threads go along the loop that another operand is contiguous in."""
        for address in self.addresses[1:] if self.loops else ():
            if step_size(address, self.loops[-1]) < _SECTOR:
                continue
            for loop in self.loops[:-1]:
                run = next((n for n in (_SECTOR, 7, 4) if is_multiple(loop.extent, n)), None)
                if run and step_size(address, loop) == 1:
                    return self._interleaved(loop, run)
        return self

    def _interleaved(self, loop: Var, run: int) -> "Walk":
        last = self.loops[-1]
        block, inside = Var(f"{loop.name}b", loop.extent // run), Var(f"{loop.name}r", run)
        outer, lanes = Var(f"{last.name}b", last.extent // self.width), Var(f"{last.name}v", self.width)
        split = Rewriter(
            {loop: block.index * run + inside.index, last: outer.index * self.width + lanes.index}
        )
        loops = [*(other for other in self.loops[:-1] if other != loop), block, outer, inside, lanes]
        return Walk(
            loops, _composed(self.substitution, split), [*map(split.index, self.addresses)], self.width
        )


def _composed(substitution: Substitution, then: Rewriter) -> Substitution:
    return {variable: then.index(index) for variable, index in substitution.items()}


def walk_of(variables: Sequence[Var], positions: Sequence[Index], addresses: Sequence[Index]) -> Walk:
    """`positions` are all the indices that the nest computes; `addresses` decide the order, by the first."""
    loops, substitution = split_loops(variables, positions)
    split = Rewriter(substitution)
    positions, addresses = ([split.index(index) for index in each] for each in (positions, addresses))
    addresses = [address for address in addresses if not address.variables.isdisjoint(loops)]
    loops, merging = merge_loops(order_loops(loops, addresses), positions)
    merge = Rewriter(merging)
    return Walk(loops, _composed(substitution, merge), [merge.index(address) for address in addresses])
