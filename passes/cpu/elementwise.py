"""Independent iterations: a kernel of their own, or the epilogue or packing step of another."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import FALSE, TRUE, Expr, Rewriter, load, nonneg, operands_first, walk
from ..loops.index import ZERO, Index, Var, as_index, ceil_div, maximum, minimum
from ..loops.nodes import Store
from .elementwise_plan import MapPlanner
from .emitter import CpuEmitter
from .lanes import narrowed
from .packing import transpose_into
from .patterns import MOST_RUNS, are_interleaved
from .plans import CpuMapPlan

_MOST_SEGMENTS = 9


def emit_map(e: CpuEmitter, variables: Sequence[Var], stores: Sequence[Store]) -> None:
    """A step inside another kernel. It is no node, so it takes the plan that ranks first."""
    nest = MapPlanner(variables, stores, e.machine, shared=False)
    emit_planned_map(e, nest, next(nest.proposals()))


def emit_planned_map(e: CpuEmitter, nest: MapPlanner, plan: CpuMapPlan) -> None:
    loops, stores = nest.loops, nest.stores
    if not loops:
        with e.scope():
            e.store_all(stores)
        return
    inner = loops[plan.lanes_along]
    across = None if plan.transposed_along is None else loops[plan.transposed_along]
    outer = [loop for loop in loops if loop not in (inner, across)]
    cycles = volume(loops) * (nest.work + 2) // e.machine.lanes
    if plan.windows:
        _emit_windows(e, outer, inner, stores, plan, cycles)
        return
    if across is None:
        outer, stores = _with_gaps_filled(outer, inner, stores)
    lengths = {inner: plan.run} if plan.run else {}
    if across is not None:
        lengths = dict(zip((inner, across), nest.transposed_block(inner, across), strict=True))
    blocks = {loop: e.variable("block", ceil_div(loop.extent, length)) for loop, length in lengths.items()}
    outer += blocks.values()
    with e.shared_nest(outer, cycles) if nest.shared else e.nest(outer):
        if plan.run and len(segments := _segments(inner, _guards(stores), is_long=True)) > 1:
            _emit_run_by_segments(e, inner, blocks[inner].index * plan.run, segments, stores, plan)
            return
        parts = {v: e.variable("part", e.block(blocks[v].index, n, v.extent)) for v, n in lengths.items()}
        place = Rewriter({v: blocks[v].index * n + parts[v].index for v, n in lengths.items()})
        stores, line = [store.rewritten(place) for store in stores], parts.get(inner, inner)
        if across is None:
            _emit_line(e, line, stores, plan)
            return
        row, columns, rows, staged = parts[across], lengths[inner], lengths[across], {}
        for found in map(place, nest.turned(inner, across)):
            scratch = e.scratch(rows * columns, found.dtype)
            source = found if found.op == "load" else _computed_along(e, row, line, found, rows, columns)
            transpose_into(e, scratch, 0, columns, row, line, source)
            staged[found] = load(scratch, [row.index * columns + line.index])
        with e.nest([row]):
            _emit_line(e, line, [store.rewritten(Rewriter(exprs=staged)) for store in stores], plan)


def _emit_run_by_segments(
    e: CpuEmitter,
    inner: Var,
    begin: Index,
    segments: Sequence[tuple[Index, Index]],
    stores: Sequence[Store],
    plan: CpuMapPlan,
) -> None:
    """The part of each segment that lies in the run from `begin`, with none of the guards between them."""
    for start, length in segments:
        first, end = maximum(begin - start, 0), minimum(begin + plan.run - start, length)
        with e.when(e.value(nonneg(end - first - 1))):
            segment = e.variable("segment", length)
            part = e.variable("part", e.size(end - first, plan.run))
            moves = (
                Rewriter({inner: segment.index + start}),
                Rewriter({segment: e.size(first, 0) + part.index}),
            )
            _emit_line(e, part, [store.rewritten(moves[0]).rewritten(moves[1]) for store in stores], plan)


def _computed_along(e: CpuEmitter, row: Var, column: Var, value: Expr, rows: int, columns: int) -> Expr:
    """Puts a block of `value` in scratch memory, with the lanes along `row`. Returns how to read it."""
    scratch = e.scratch(rows * columns, value.dtype)
    store = Store(scratch, (column.index * rows + row.index,), value)
    with e.nest([column]):
        _emit_line(e, row, [store], CpuMapPlan(width=e.machine.lanes))
    return store.target


def _with_gaps_filled(outer: list[Var], inner: Var, stores: list[Store]) -> tuple[list[Var], list[Store]]:
    """Unrolls a short loop whose stores lie between those of neighbouring lanes."""
    for loop in (loop for loop in outer if 1 < (loop.extent.static or 0) <= MOST_RUNS):
        places = [Rewriter({loop: as_index(n)}) for n in range(loop.extent.example)]
        unrolled = [store.rewritten(place) for place in places for store in stores]
        if are_interleaved(unrolled, inner):
            return [other for other in outer if other != loop], unrolled
    return outer, stores


def _emit_windows(
    e: CpuEmitter, outer: Sequence[Var], inner: Var, stores: Sequence[Store], plan: CpuMapPlan, cycles: Index
) -> None:
    """Computes neighbouring windows together, which share their weights and much of their input."""
    *others, loop = outer
    count = plan.windows
    group, rest = e.variable("group", loop.extent // count), e.variable("rest", loop.extent % count)
    together = [s.rewritten(Rewriter({loop: group.index * count + n})) for n in range(count) for s in stores]
    with e.shared_nest(others, cycles):
        if group.extent != 0:
            with e.nest([group]):
                _emit_line(e, inner, together, plan)
        if rest.extent != 0:
            with e.nest([rest]):
                alone = Rewriter({loop: group.extent * count + rest.index})
                _emit_line(e, inner, [store.rewritten(alone) for store in stores], plan, versioned=False)


def _interleave(e: CpuEmitter, values: Sequence[Expr]) -> None:
    """Emits several chains of arithmetic in step, so that what they share is soon out of the registers."""
    depths = dict.fromkeys(values, 0)
    for expr in reversed(operands_first(values)):
        if expr in depths and expr.op != "guarded":
            depths |= {arg: max(depths.get(arg, 0), depths[expr] + 1) for arg in expr.args}
    for expr in sorted(depths, key=lambda expr: -depths[expr]):
        if expr.op in ("add", "select"):
            e.value(expr)


def _emit_line(
    e: CpuEmitter, inner: Var, stores: Sequence[Store], plan: CpuMapPlan, versioned: bool = True
) -> None:
    """Away from the borders of a padded window no guard fails, so that case gets a loop with none."""
    guards = _guards(stores)
    fixed = list(dict.fromkeys(test for test in guards if inner not in test.variables and not test.loads))

    def run(version: Sequence[Store]) -> list[Value]:
        for start, length in _segments(inner, guards):
            segment = inner if length == inner.extent else e.variable("segment", length)
            part = [store.rewritten(Rewriter({inner: segment.index + start})) for store in version]

            def body(position: Index, segment: Var = segment, part: list[Store] = part) -> None:
                rewrite = Rewriter({segment: position})
                placed = [store.rewritten(rewrite) for store in part]
                if plan.windows:
                    _interleave(e, [store.value for store in placed])
                e.store_all(placed)

            e.vectors(length, narrowed(plan.width, length, e.machine.lanes), body)
        return []

    if len(fixed) < 3 or not versioned:
        run(stores)
        return
    inside = Rewriter(exprs=dict.fromkeys(fixed, TRUE))
    everywhere = e.value(reduce(Expr.__and__, fixed))
    e.branch(everywhere, lambda: run([store.rewritten(inside) for store in stores]), lambda: run(stores))


def _guards(stores: Sequence[Store]) -> list[Expr]:
    return [x.args[0] for x in walk(store.value for store in stores) if x.op == "guarded"]


def _segments(inner: Var, guards: Sequence[Expr], is_long: bool = False) -> list[tuple[Index, Index]]:
    """The runs of `inner` within which no guard of a concatenation or a padding changes.

    A long line is worth more of them, and those of dynamic lengths.
    """
    whole, cuts = [(ZERO, inner.extent)], dict[Index, None]()
    for test in walk(guards):
        if test.op == "nonneg" and (step := test.indices[0].stride(inner)) in (1, -1):
            assert step is not None
            offset = test.indices[0] - step * inner.index
            if offset.static is not None or (is_long and offset.is_size):
                cuts[-offset if step == 1 else offset + 1] = None
    if (inner.extent.static is None and not is_long) or len(cuts) >= _MOST_SEGMENTS * (3 if is_long else 1):
        return whole
    inside = [
        cut for cut in cuts if nonneg(cut - 1) is not FALSE and nonneg(inner.extent - cut - 1) is not FALSE
    ]
    edges = [ZERO, *sorted(inside, key=lambda cut: cut.example), inner.extent]
    segments = [(start, end - start) for start, end in pairwise(edges)]
    return segments if all(nonneg(length) is TRUE for _, length in segments) else whole
