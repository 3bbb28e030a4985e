"""Restates reductions in the form that suits their size."""

import itertools
import math
from functools import reduce

from ..loops.buffer import Buffer
from ..loops.domain import indices_of, volume
from ..loops.expr import Expr, apply, select, substitute
from ..loops.functions import combine
from ..loops.index import Var, as_index
from ..loops.nodes import Map, Node, Reduce, Softmax, Store
from ..loops.program import Program

_LARGEST_WINDOW = 49


def unroll_small_reductions(program: Program) -> None:
    """Pooling and depthwise windows become elementwise expressions, which fuse with their readers."""
    for position, node in enumerate(program.nodes):
        count = volume(node.reduced).static if isinstance(node, Reduce) else None
        if isinstance(node, Reduce) and count and count <= (_LARGEST_WINDOW if _slides(node) else 3):
            points = itertools.product(*(range(loop.extent.example) for loop in node.reduced))
            terms = [
                substitute(node.store.value, dict(zip(node.reduced, map(as_index, point), strict=True)))
                for point in points
            ]
            value = reduce(lambda a, b, kind=node.reduction: combine(kind, a, b), terms)  # type: ignore[misc]
            store = Store(node.store.buffer, node.store.indices, value)
            program.nodes[position] = Map(node.variables, [store], origins=node.origins)


def _slides(node: Reduce) -> bool:
    return any(
        not index.variables.isdisjoint(node.reduced) and not index.variables.isdisjoint(node.variables)
        for found in node.loads
        for index in found.indices
    )


def expand_softmax(program: Program) -> None:
    program.nodes = [
        step for node in program.nodes for step in (_softmax(node) if isinstance(node, Softmax) else [node])
    ]


def softmax_shift(largest: Expr, safe: bool) -> Expr:
    return select(largest.equals(-math.inf), 0, largest) if safe else largest


def softmax_scale(total: Expr, safe: bool) -> Expr:
    return select(total.equals(0), 0, 1 / total) if safe else 1 / total


def _softmax(node: Softmax) -> list[Node]:
    rows = tuple(variable for variable in node.variables if variable != node.axis)
    steps: list[Node] = []

    def step(variables: tuple[Var, ...], value: Expr, reduction: str | None = None) -> Expr:
        buffer = Buffer(tuple(variable.extent for variable in variables), value.dtype)
        store = Store(buffer, indices_of(variables), value)
        steps.append(Reduce(rows, (node.axis,), reduction, store) if reduction else Map(variables, [store]))
        return store.target

    scores = node.store.value if node.store.value.op == "load" else step(node.variables, node.store.value)
    shift = softmax_shift(step(rows, scores, "max_of_numbers"), node.safe)
    powers = step(node.variables, apply("exp_nonpositive", scores - shift))
    scale = step(rows, softmax_scale(step(rows, powers, "add"), node.safe))
    steps.append(Map(node.variables, [Store(node.store.buffer, node.store.indices, powers * scale)]))
    for each in steps:
        each.origins, each.at_load = node.origins, node.at_load
        for buffer in each.writes if node.at_load else ():
            buffer.role = "derived"
    return steps
