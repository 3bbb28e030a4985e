"""Chooses how a kernel walks its elements: the loops, their order, and the one that becomes the lanes."""

from collections.abc import Collection, Sequence

from ..loops.buffer import Buffer
from ..loops.domain import merge_loops, order_loops, split_loops
from ..loops.expr import Expr, Rewriter, walk
from ..loops.index import Index, Var
from ..loops.nodes import Store
from ..schedule.inline import cost
from ..schedule.layout import main_addresses


def accesses(stores: Sequence[Store], private: Collection[Buffer] = ()) -> list[Expr]:
    """The targets of the stores, then what they load."""
    found = [*(s.target for s in stores), *(each for s in stores for e in s.exprs for each in e.loads)]
    return [each for each in dict.fromkeys(found) if each.op == "load" and each.buffer not in private]


def _positions(stores: Sequence[Store], private: Collection[Buffer]) -> list[Index]:
    exprs = walk([*(store.target for store in stores), *(store.value for store in stores)])
    return [e.indices[0] for e in exprs if e.indices and (e.op != "load" or e.buffer not in private)]


def arrange(
    groups: Sequence[Sequence[Var]], stores: Sequence[Store], private: Collection[Buffer] = ()
) -> tuple[list[list[Var]], list[Store]]:
    """Splits, orders and merges each group of loops around flat `stores`, whatever is `private` aside."""
    arranged = []
    for group in groups:
        loops, split = split_loops(group, _positions(stores, private))
        rewrite = Rewriter(split)
        stores = [store.rewritten(rewrite) for store in stores]
        leading = [store.address for store in stores[:1] if len(groups) == 1]
        loops = order_loops(loops, [*leading, *main_addresses(accesses(stores, private))[:4]])
        loops, merged = merge_loops(loops, _positions(stores, private))
        rewrite = Rewriter(merged)
        stores = [store.rewritten(rewrite) for store in stores]
        arranged.append(loops)
    return arranged, list(stores)


def is_scattered(access: Expr, loop: Var) -> bool:
    return loop in access.variables and access.indices[0].stride(loop) != 1


def operations(stores: Sequence[Store]) -> int:
    """Roughly the vector instructions for one element."""
    return cost(*(store.value for store in stores)) + len(accesses(stores))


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
