"""Restates reductions in the form that suits their size."""

import itertools
import math
from functools import reduce

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, order_loops, step_size, variables_for, volume
from ..loops.expr import Expr, Rewriter, apply, guarded, load, nonneg, select, substitute
from ..loops.functions import combine
from ..loops.index import Var, as_index, ceil_div
from ..loops.nodes import Map, Node, Reduce, Softmax, Store, identity
from ..loops.program import Program
from .layout import choose_layout, main_addresses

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


def split_long_reductions(program: Program, parallelism: int) -> None:
    """A long reduction to few results runs in two steps: parts side by side, then the parts' total."""
    nodes: list[Node] = []
    for node in program.nodes:
        if isinstance(node, Reduce) and (parts := _part_count(node, parallelism)) > 1:
            nodes.append(_split_off(node, parts))
        nodes.append(node)
    program.nodes = nodes


def _part_count(node: Reduce, parallelism: int) -> int:
    rows, length = volume(node.variables).example, volume(node.reduced).example
    addresses = main_addresses(node.loads)
    # Results that lie side by side in the source are computed together, as one vector.
    if addresses and any(step_size(addresses[0], loop) == 1 for loop in node.variables):
        rows, length = math.ceil(rows / 64), length * min(rows, 64)
    if length < 2**15 or (rows >= parallelism and length < 2**20):
        return 1
    return min(max(math.ceil(parallelism / max(rows, 1)), length // 2**18), length // 2**12, 1024)


def _split_off(node: Reduce, wanted: int) -> Reduce:
    """Returns the first step, and turns `node` into the second."""
    loops = order_loops([loop for loop in node.reduced if loop.extent != 1], main_addresses(node.loads))
    outer = next((loop for loop in loops if loop.extent.example >= wanted), None)
    outer = outer or max(loops, key=lambda loop: loop.extent.example)
    size = outer.extent.static
    count = next(
        (n for n in range(wanted, 2 * wanted) if size and size % n == 0), min(wanted, size or wanted)
    )
    part, inside = Var("part", count), Var(outer.name, ceil_div(outer.extent, count))
    position = part.index * inside.extent + inside.index
    dtype = dtypes.computed(node.store.buffer.dtype)
    value = Rewriter({outer: position})(node.store.value)
    value = guarded(nonneg(outer.extent - 1 - position), value, identity(node.reduction, dtype))
    variables = (part, *node.variables)
    partial = Buffer(
        tuple(loop.extent for loop in variables), dtype, "derived" if node.at_load else "temporary"
    )
    reduced = tuple(inside if loop == outer else loop for loop in node.reduced)
    store = Store(partial, indices_of(variables), value)
    first = Reduce(variables, reduced, node.reduction, store, origins=node.origins, at_load=node.at_load)
    choose_layout(first)
    node.reduced = variables_for([part.extent], "r")
    total = load(partial, indices_of((*node.reduced, *node.variables)))
    node.store = Store(node.store.buffer, node.store.indices, total)
    return first
