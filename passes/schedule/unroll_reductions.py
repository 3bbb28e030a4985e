"""A reduction over a few terms -> an elementwise expression, which can fuse with its readers.

This is what pooling becomes, and a depthwise window unless the target has a kernel for that.
The terms are combined in loop order.
"""

import itertools
from functools import partial, reduce

from ..codegen.backend import Backend
from ..loops import dtypes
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
    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Reduce) or (backend.slides_windows and is_weighted_window(node)):
            return None
        if can_unroll(node):
            return Replacement("window" if _slides(node) else "few terms", [unrolled(node)])
        return Decline(f"the window's size is dynamic or above {_LARGEST_WINDOW}") if _slides(node) else None

    replace_nodes(program, log, rule)


def can_unroll(node: Reduce) -> bool:
    return 0 < (volume(node.reduced).static or 0) <= (_LARGEST_WINDOW if _slides(node) else _MOST_TERMS)


def unrolled(node: Reduce) -> Map:
    points = itertools.product(*(range(loop.extent.example) for loop in node.reduced))
    terms = [
        substitute(node.store.value, dict(zip(node.reduced, map(as_index, point), strict=True)))
        for point in points
    ]
    store = Store(node.store.buffer, node.store.indices, reduce(partial(combine, node.reduction), terms))
    return Map(node.variables, [store], origins=node.origins, at_load=node.at_load)


def is_weighted_window(node: Reduce) -> bool:
    """Whether it is a depthwise convolution: a window's sum, with a weight for each tap and channel."""
    value = node.store.value
    if node.reduction != "add" or value.op != "mul" or not dtypes.is_float(value.dtype) or not _slides(node):
        return False
    weight = value.args[1]
    return weight.op == "load" and len(weight.variables.intersection(node.variables)) == 1


def _slides(node: Reduce) -> bool:
    return any(
        not index.variables.isdisjoint(node.reduced) and not index.variables.isdisjoint(node.variables)
        for found in node.loads
        for index in found.indices
    )


PASS = LoopPass("unroll-reductions", unroll_reductions)
