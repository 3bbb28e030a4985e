"""Finds the keys at the end of a block that a mask hides from a whole tile of queries, to skip them.

That is exact only while the operands are ordinary numbers: a hidden NaN or infinity reaches eager's result.
"""

import math
from collections.abc import Sequence

from ..codegen.arithmetic import convert
from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import Expr, Rewriter, cast, const, index_value, select, substitute, walk
from ..loops.index import Index, Var, ceil_div, minimum
from ..loops.nodes import Attention
from .emitter import CpuEmitter

# Together, these keep a scaled dot product far below the last bit of the largest float.
_LARGEST_SQUARES, _LARGEST_SCALE = 1e18, 1e6


def hidden_keys(node: Attention) -> Expr | None:
    """Whether a score is -inf, if the mask alone decides that."""
    without_dot = Rewriter(exprs={node.dot: const(0, node.dtype)})(node.score)
    if node.weight.op != "const" or not math.isfinite(node.weight.detail):
        return None
    if node.key not in without_dot.variables or not _scale(node.score, node.dot) <= _LARGEST_SCALE:
        return None
    return without_dot.equals(-math.inf)


def _scale(score: Expr, dot: Expr) -> float:
    """The most that a score can move for each unit of the dot product."""
    if dot not in walk([score]):
        return 0
    if score is dot:
        return 1
    first, *others = [_scale(arg, dot) for arg in score.args] or [math.inf]
    if score.op in ("add", "sub"):
        return first + others[0]
    if score.op == "select" and not first:
        return max(others)
    if score.op in ("mul", "div") and score.args[1].op == "const" and score.args[1].detail > 0:
        return float(first * score.args[1].detail ** (1 if score.op == "mul" else -1))
    return math.inf


def are_ordinary(e: CpuEmitter, runs: Sequence[tuple[Sequence[Var], Expr]]) -> Value:
    """Whether each value is far from overflow all over its loops, of which the last is the lanes."""
    width = 2 * e.machine.lanes
    dtype = runs[0][1].dtype

    def add_squares(loops: Sequence[Var], element: Expr, totals: list[Value]) -> list[Value]:
        if len(loops) > 1:
            return e.fold(loops[0], totals, lambda inner: add_squares(loops[1:], element, inner))

        def step(position: Index, inner: list[Value]) -> list[Value]:
            value = substitute(element, {loops[0]: position})
            return [e.combine("add", inner[0], e.value(value * value))]

        return e.vector_fold(loops[0].extent, width, totals, step)

    totals = [e.constant(0, dtype, width)]
    for loops, element in runs:
        totals = totals if volume(loops) == 0 else add_squares(loops, element, totals)
    return e.value(e.wrap(e.across_lanes("add", totals[0])) < _LARGEST_SQUARES)


def visible_keys(e: CpuEmitter, hidden: Expr, row: Var, key: Var, width: int, may_skip: Expr) -> Index:
    """How many keys, in whole vectors of `width`, reach the last one that any row sees. At least one."""

    def furthest(position: Index, reach: list[Value]) -> list[Value]:
        assert e.lanes is not None
        vectors = cast(index_value((position - e.lanes.lane.index) // width + 1), "i32")
        return [e.combine("max", reach[0], e.value(select(substitute(hidden, {key: position}), 0, vectors)))]

    def search() -> list[Value]:
        start = [e.constant(1, "i32", width)]
        (reach,) = e.fold(row, start, lambda inner: e.vector_fold(key.extent, width, inner, furthest))
        return [e.across_lanes("max", reach)]

    corner = substitute(hidden, {row: row.extent - 1, key: key.extent - 1})
    everything = cast(index_value(ceil_div(key.extent, width)), "i32")
    (vectors,) = e.branch(e.value(may_skip & corner), search, lambda: [e.value(everything)])
    count = e.named(convert(e, vectors, "index"), max(key.extent.example // width, 1), 1) * width
    return count if key.extent % width == 0 else e.size(minimum(count, key.extent), key.extent.example, 1)
