"""Numbers the points of a loop nest so that neighbouring threads touch neighbouring memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..loops.domain import Substitution, extents_of, merge_loops, order_loops, split_loops, step_size
from ..loops.expr import Expr, Rewriter, positions
from ..loops.flat import Flattener
from ..loops.index import ZERO, Index, Var, product, unflatten
from ..loops.nodes import Store
from .lanes import WIDTH, is_multiple

# Elements that fill a 32-byte sector, the least that a GPU fetches.
_SECTOR = 8


@dataclass(frozen=True)
class _Arrangement:
    """Restates a nest over its split and merged loops.

    One substitution cannot do it. Merging takes loops out of their ranges, which is right only for
    the addresses that are left after splitting, and not for a division that these have cancelled.
    """

    flatten: Flattener
    split: Rewriter
    merge: Rewriter

    def __call__(self, expr: Expr) -> Expr:
        return self.merge(self.split(self.flatten(expr)))

    def store(self, store: Store) -> Store:
        return self.flatten.store(store).rewritten(self.split).rewritten(self.merge)


@dataclass(frozen=True)
class Walk:
    """`loops`, outermost first, cover the nest. A step takes `width` points of the last."""

    arranged: _Arrangement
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
        """The variables of what has been `arranged`, at one step."""
        digits = list(unflatten(step, self._extents))
        digits[-1:] = [last * self.width + lane for last in digits[-1:]]
        rewrite = Rewriter(dict(zip(self.loops, digits, strict=True)))
        return {variable: rewrite.index(index) for variable, index in self.substitution.items()}

    def vectorised(self) -> "Walk":
        if self.stride != 1 or not is_multiple(self.loops[-1].extent, WIDTH):
            return self
        return replace(self, width=WIDTH)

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
        substitution = {variable: split.index(index) for variable, index in self.substitution.items()}
        return Walk(self.arranged, loops, substitution, [*map(split.index, self.addresses)], self.width)


def walk_of(variables: Sequence[Var], exprs: Sequence[Expr], addresses: Sequence[Index]) -> Walk:
    """`exprs` are all that the nest computes, and its stores' targets. `addresses` decide the order."""
    flatten = Flattener()
    exprs = [*map(flatten, exprs)]
    loops, splitting = split_loops(variables, positions(exprs))
    split = Rewriter(splitting)
    addresses = [a for a in map(split.index, addresses) if not a.variables.isdisjoint(loops)]
    loops, merging = merge_loops(order_loops(loops, addresses), positions(map(split, exprs)))
    merge = Rewriter(merging)
    unchanged = {loop: loop.index for loop in loops}
    return Walk(_Arrangement(flatten, split, merge), loops, unchanged, [*map(merge.index, addresses)])
