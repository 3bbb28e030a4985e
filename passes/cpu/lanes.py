"""What it costs to make a loop the lanes, and how many registers a step along it takes."""

from ..loops.expr import Expr, Rewriter
from ..loops.index import Index, Var, ceil_div
from .patterns import runs_of, stretch_of


def scattering(access: Expr, loop: Var, lanes: int) -> float:
    """1 if an access along `loop` goes lane by lane, 0 if it is one vector, and little if it is a few."""
    address = access.indices[0]
    if loop not in access.variables or address.stride(loop) == 1:
        return 0
    lane = Var("lane", min(loop.extent.static or lanes, lanes))
    address = Rewriter({loop: Var("step", ceil_div(loop.extent, lanes)).index * lanes + lane.index}).index(
        address
    )
    runs = None if address.lookups else runs_of(address, lane, lanes, is_exact=False)
    if runs is None:
        return 1 if stretch_of(address, lane) is None else 0.3
    return len(runs) / lanes


def lane_cost(loop: Var, work: int, scattered: float, lanes: int) -> float:
    """The time per element if `loop` becomes the lanes, with that many accesses done lane by lane."""
    length = max(loop.extent.example, 1 if loop.extent.static else lanes)
    vectors = -(-length // lanes)
    return (work * vectors + 2) / length + 1.5 * scattered


def vector_widths(lanes: int) -> tuple[int, ...]:
    return lanes, 2 * lanes, 4 * lanes


def vector_width(extent: Index, lanes: int, work: int) -> int:
    """Several registers at a time hide latency, as long as they do not spill."""
    registers = 4 if work <= 6 and extent.static is not None else 2 if work <= 60 else 1
    return narrowed(registers * lanes, extent, lanes)


def narrowed(width: int, extent: Index, lanes: int) -> int:
    """Without the registers that a short loop would leave empty."""
    while width > lanes and 0 < (extent.static or 0) < width:
        width //= 2
    return width
