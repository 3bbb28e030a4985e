"""A reduction over a few terms -> an elementwise expression, which can fuse with its readers.

This is what pooling and depthwise windows become. The terms are combined in loop order.
"""

import itertools
from functools import partial, reduce

from ..codegen.backend import Backend
from ..loops.domain import volume
from ..loops.expr import substitute
from ..loops.functions import combine
from ..loops.index import as_index
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Map, Node, Reduce, Store
from ..loops.program import Program
from ..step import Decline

_LARGEST_WINDOW = 49
_MOST_TERMS = 3


def unroll_reductions(program: Program, backend: Backend, log: Log) -> None:
    replace_nodes(program, log, _unrolled)


def _unrolled(node: Node) -> Replacement | Decline | None:
    if not isinstance(node, Reduce):
        return None
    count, slides = volume(node.reduced).static, _slides(node)
    if not count or count > (_LARGEST_WINDOW if slides else _MOST_TERMS):
        return Decline(f"the window's size is dynamic or above {_LARGEST_WINDOW}") if slides else None
    points = itertools.product(*(range(loop.extent.example) for loop in node.reduced))
    terms = [
        substitute(node.store.value, dict(zip(node.reduced, map(as_index, point), strict=True)))
        for point in points
    ]
    store = Store(node.store.buffer, node.store.indices, reduce(partial(combine, node.reduction), terms))
    unrolled = Map(node.variables, [store], origins=node.origins, at_load=node.at_load)
    return Replacement("window" if slides else "few terms", [unrolled])


def _slides(node: Reduce) -> bool:
    return any(
        not index.variables.isdisjoint(node.reduced) and not index.variables.isdisjoint(node.variables)
        for found in node.loads
        for index in found.indices
    )


PASS = LoopPass("unroll-reductions", unroll_reductions)
