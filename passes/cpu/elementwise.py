"""Independent iterations: a kernel of their own, or the epilogue or packing step of another."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import TRUE, Expr, Rewriter, load, substitute, walk
from ..loops.flat import Flattener
from ..loops.index import Index, Var, as_index, ceil_div
from ..loops.nodes import Store
from .arrangement import accesses, arrange, is_scattered, lane_cost, operations, vector_width
from .emitter import CpuEmitter
from .packing import transpose_into

_LONGEST_RUN = 2048
_TRANSPOSED_ROWS, _TRANSPOSED_COLUMNS = 16, 128
_MOST_TRANSPOSED = 4
_MOST_SEGMENTS = 9
_WINDOW_COUNTS = (6, 4, 7, 5)


def emit_map(e: CpuEmitter, variables: Sequence[Var], stores: Sequence[Store], shared: bool = False) -> None:
    """If `shared`, the iterations are divided between the workgroups."""
    flatten = Flattener()
    (loops,), stores = arrange([variables], [flatten.store(store) for store in stores])
    if not loops:
        with e.scope():
            e.store_all(stores)
        return
    work = operations(stores)
    inner, across, turned = _choose_lanes(e, loops, stores, work)
    outer = [loop for loop in loops if loop not in (inner, across)]
    lengths = {inner: _TRANSPOSED_COLUMNS, across: _TRANSPOSED_ROWS} if across else {}
    if shared and not across and volume(outer).example < 16 and (inner.extent.static or 2**30) > _LONGEST_RUN:
        lengths = {inner: _LONGEST_RUN}
    blocks = {loop: e.variable("block", ceil_div(loop.extent, length)) for loop, length in lengths.items()}
    outer += blocks.values()

    cycles = volume(loops) * (work + 2) // e.machine.lanes
    if shared and not lengths and outer and _slides(stores, outer[-1], inner):
        _emit_windows(e, outer, inner, stores, cycles)
        return
    with e.shared_nest(outer, cycles) if shared else e.nest(outer):
        parts = {v: e.variable("part", e.block(blocks[v].index, n, v.extent)) for v, n in lengths.items()}
        place = Rewriter({v: blocks[v].index * n + parts[v].index for v, n in lengths.items()})
        stores, inner = [store.rewritten(place) for store in stores], parts.get(inner, inner)
        if across is None:
            _emit_line(e, inner, stores, work)
            return
        row, staged = parts[across], {}
        for found in map(place, turned):
            scratch = e.scratch(_TRANSPOSED_ROWS * _TRANSPOSED_COLUMNS, found.dtype)
            transpose_into(e, scratch, 0, _TRANSPOSED_COLUMNS, row, inner, found)
            staged[found] = load(scratch, [row.index * _TRANSPOSED_COLUMNS + inner.index])
        with e.nest([row]):
            _emit_line(e, inner, [store.rewritten(Rewriter(exprs=staged)) for store in stores], work)


def _choose_lanes(
    e: CpuEmitter, loops: Sequence[Var], stores: Sequence[Store], work: int
) -> tuple[Var, Var | None, list[Expr]]:
    """The loop for the lanes; and loads that run along another loop, which are transposed in registers."""
    touched, lanes = accesses(stores), e.machine.lanes
    exprs = list(walk(store.value for store in stores))
    fixed = {store.target for store in stores} | {f for x in exprs if x.op == "guarded" for f in x.loads}
    options: list[tuple[float, Var, Var | None, list[Expr]]] = []
    for inner in reversed(loops):
        scattered = [access for access in touched if is_scattered(access, inner)]
        options.append((lane_cost(inner, work, len(scattered), lanes), inner, None, []))
        for across in (loop for loop in loops if loop != inner and loop.extent.example >= lanes // 2):
            turned = [a for a in scattered if a not in fixed and a.indices[0].stride(across) == 1]
            if turned := turned[:_MOST_TRANSPOSED]:
                remaining = len(scattered) - 0.7 * len(turned)
                options.append((lane_cost(inner, work, remaining, lanes), inner, across, turned))
    return min(options, key=lambda option: option[0])[1:]


def _slides(stores: Sequence[Store], loop: Var, inner: Var) -> bool:
    """Whether the next iteration of `loop` reads much of what this one does."""
    loads = {found for store in stores for found in store.value.loads if inner in found.variables}
    moved = {substitute(found, {loop: loop.index + 1}) for found in loads}
    return (
        len(stores) <= 2
        and len(loads) >= 9
        and 2 * len(loads & moved) >= len(loads)
        and loop.extent.example >= 4
    )


def _emit_windows(
    e: CpuEmitter, outer: Sequence[Var], inner: Var, stores: Sequence[Store], cycles: Index
) -> None:
    """Computes neighbouring windows together, which share their weights and much of their input."""
    *others, loop = outer
    count = next((n for n in _WINDOW_COUNTS if loop.extent % n == 0), _WINDOW_COUNTS[0])
    group, rest = e.variable("group", loop.extent // count), e.variable("rest", loop.extent % count)
    together = [s.rewritten(Rewriter({loop: group.index * count + n})) for n in range(count) for s in stores]
    with e.shared_nest(others, cycles):
        if group.extent != 0:
            with e.nest([group]):
                _emit_line(e, inner, together, None)
        if rest.extent != 0:
            with e.nest([rest]):
                alone = Rewriter({loop: group.extent * count + rest.index})
                _emit_line(e, inner, [store.rewritten(alone) for store in stores], None, versioned=False)


def _interleave(e: CpuEmitter, values: Sequence[Expr]) -> None:
    """Emits several chains of arithmetic in step, so that what they share is soon out of the registers."""
    depths = dict.fromkeys(values, 0)
    for expr in sorted(walk(values), key=lambda expr: -expr.serial):
        if expr in depths and expr.op != "guarded":
            depths |= {arg: max(depths.get(arg, 0), depths[expr] + 1) for arg in expr.args}
    for expr in sorted(depths, key=lambda expr: -depths[expr]):
        if expr.op in ("add", "select"):
            e.value(expr)


def _emit_line(
    e: CpuEmitter, inner: Var, stores: Sequence[Store], work: int | None, versioned: bool = True
) -> None:
    """Away from the borders of a padded window no guard fails, so that case gets a loop with none.

    Without `work`, the stores are neighbouring windows.
    """
    guards = [x.args[0] for x in walk(store.value for store in stores) if x.op == "guarded"]
    fixed = list(dict.fromkeys(test for test in guards if inner not in test.variables and not test.loads))

    def run(version: Sequence[Store]) -> list[Value]:
        for start, length in _segments(inner, guards):
            segment = inner if length == inner.extent else e.variable("segment", length)
            part = [store.rewritten(Rewriter({inner: segment.index + start})) for store in version]

            def body(position: Index, segment: Var = segment, part: list[Store] = part) -> None:
                rewrite = Rewriter({segment: position})
                placed = [store.rewritten(rewrite) for store in part]
                if work is None:
                    _interleave(e, [store.value for store in placed])
                e.store_all(placed)

            lanes = e.machine.lanes
            e.vectors(length, lanes if work is None else vector_width(length, lanes, work), body)
        return []

    if len(fixed) < 3 or not versioned:
        run(stores)
        return
    inside = Rewriter(exprs=dict.fromkeys(fixed, TRUE))
    everywhere = e.value(reduce(Expr.__and__, fixed))
    e.branch(everywhere, lambda: run([store.rewritten(inside) for store in stores]), lambda: run(stores))


def _segments(inner: Var, guards: Sequence[Expr]) -> list[tuple[int, Index]]:
    """The runs of `inner` within which no guard of a concatenation or a padding changes."""
    length, cuts = inner.extent.static, set()
    for test in walk(guards):
        if test.op == "nonneg" and (step := test.indices[0].stride(inner)) in (1, -1):
            assert step is not None
            if (offset := (test.indices[0] - step * inner.index).static) is not None:
                cuts.add(-offset if step == 1 else offset + 1)
    if length is None or len(cuts) >= _MOST_SEGMENTS:
        return [(0, inner.extent)]
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < length), length]
    return [(start, as_index(end - start)) for start, end in pairwise(edges)]
