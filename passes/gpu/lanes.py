"""Reasoning about the neighbouring elements that one thread handles as a vector."""

from ..loops.expr import Expr, Rewriter, nonneg, walk
from ..loops.index import Index, Var, exact_quotient

# SPIR-V has no longer vectors, and 16 bytes is the longest load.
WIDTH = 4


class Lane(Var):
    """A variable that takes all of its values at once."""

    def __init__(self, width: int) -> None:
        super().__init__("lane", width)
        self.width = width


def lane_of(index: Index | Expr) -> Lane | None:
    return next((variable for variable in index.variables if isinstance(variable, Lane)), None)


def is_multiple(size: Index, factor: int) -> bool:
    return exact_quotient(size, Index({(): factor})) is not None


def aligned_start(address: Index, lane: Lane) -> Index | None:
    """The first lane's address, if the lanes lie side by side and start at a multiple of their number."""
    start = address - lane.index
    return start if lane not in start.variables and is_multiple(start, lane.width) else None


def without_lanes(test: Expr) -> Expr:
    """An equal test, which names no lane where a bound never falls inside a vector."""
    if (lane := lane_of(test)) is None:
        return test
    bounds = {e: e.indices[0] // lane.width for e in walk([test]) if e.op == "nonneg" and lane in e.variables}
    return Rewriter(exprs={e: nonneg(i) for e, i in bounds.items() if lane not in i.variables})(test)
