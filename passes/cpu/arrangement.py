"""The loops in which a kernel walks its elements, and their order."""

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


def operations(stores: Sequence[Store]) -> int:
    """Roughly the vector instructions for one element."""
    return cost(*(store.value for store in stores)) + len(accesses(stores))
