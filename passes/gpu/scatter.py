"""Updates at positions that come from data, in parallel even where they collide."""

from collections.abc import Callable
from dataclasses import dataclass

from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.domain import extents_of, volume
from ..loops.expr import Expr, Rewriter, cast, index_value, nonneg
from ..loops.functions import combine
from ..loops.index import Index, Var, as_index, maximum, minimum, total, unflatten
from ..loops.nodes import Scatter, Store
from ..schedule.layout import main_addresses
from .collisions import MOST_ORDERED, NO_UPDATE, Link, Listed, colliding_loops, has_few_collisions
from .elementwise import thread_for_each
from .emitter import GpuEmitter, power_of_two
from .walk import Walk, walk_of


@dataclass(frozen=True)
class _Way:
    """One way to run a scatter: on how many threads, and what the thread of each number does."""

    threads: Index
    run: Callable[[Index], None]


def generate_scatter(g: GpuEmitter, node: Scatter) -> None:
    colliding = colliding_loops(node)
    if colliding and has_few_collisions(node):
        way = _in_order(g, node)
    else:
        way = _along_lists(g, node) if isinstance(node, Listed) else _all_at_once(g, node)
        if volume(colliding).static is None and dtypes.is_float(node.store.buffer.dtype):
            way = _either(g, MOST_ORDERED - volume(colliding), _in_order(g, node), way)
    with thread_for_each(g, way.threads) as item:
        way.run(item)


def _either(g: GpuEmitter, margin: Index, first: _Way, second: _Way) -> _Way:
    """The first way in calls where `margin` is not negative."""
    is_first = minimum(maximum(margin + 1, 0), 1)

    def run(item: Index) -> None:
        for way, applies in ((first, nonneg(margin)), (second, nonneg(-margin - 1))):
            with g.where(applies):
                way.run(g.let("item", item, way.threads))

    g.require_narrow(second.threads)
    return _Way(is_first * first.threads + (1 - is_first) * second.threads, run)


def _walk(node: Scatter, loops: list[Var], *others: Expr) -> Walk:
    exprs = [*node.exprs, *(store.target for store in node.all_stores), *others]
    return walk_of(loops, exprs, [*main_addresses(node.loads), node.store.address])


def _all_at_once(g: GpuEmitter, node: Scatter) -> _Way:
    walk = _walk(node, list(node.variables))

    def run(step: Index) -> None:
        here = Rewriter(walk.at(step))
        store = walk.arranged.store(node.store).rewritten(here)
        if isinstance(node, Link):
            replaced = g.swap_atomically(store.buffer, store.address, g.value(store.value))
            following = walk.arranged.store(node.following).rewritten(here)
            g.store(following.buffer, following.address, replaced)
        elif node.combine is not None and colliding_loops(node):
            value = g.value(cast(store.value, store.target.dtype))
            g.combine_atomically(node.combine, store.buffer, store.address, value)
        else:
            _update(g, store, node.combine)

    return _Way(walk.steps, run)


def _update(g: GpuEmitter, store: Store, reduction: str | None) -> None:
    value = (
        store.value
        if reduction is None
        else combine(reduction, store.target, cast(store.value, store.target.dtype))
    )
    g.store_all([Store(store.buffer, store.indices, value)])


def _at_update(walk: Walk, step: Index, colliding: list[Var], number: Index) -> Rewriter:
    return Rewriter(
        walk.at(step) | dict(zip(colliding, unflatten(number, extents_of(colliding)), strict=True))
    )


def _in_order(g: GpuEmitter, node: Scatter) -> _Way:
    """Each element has one owner, a thread that looks at every update and applies those that are its own."""
    colliding = colliding_loops(node)
    moving = index_value(total(i for i in node.store.indices if not i.variables.isdisjoint(colliding)))
    walk = _walk(node, [loop for loop in node.variables if loop not in colliding], moving)
    busy = g.device.processors * 1024 // max(walk.steps.example, 1)
    owners = power_of_two(min(busy, min(volume(colliding).example, MOST_ORDERED) // 2))

    def run(item: Index) -> None:
        owner, step = unflatten(item, [as_index(owners), walk.steps])

        def visit(number: Index) -> None:
            here = _at_update(walk, step, colliding, number)
            is_own = (cast(here(walk.arranged(moving)), "i32") & (owners - 1)).equals(_word(owner))
            with g.where(is_own):
                _update(g, walk.arranged.store(node.store).rewritten(here), node.combine)

        g.each(volume(colliding), visit)

    return _Way(walk.steps * owners, run)


def _along_lists(g: GpuEmitter, node: Listed) -> _Way:
    colliding = colliding_loops(node)
    walk, count = _walk(node, [loop for loop in node.variables if loop not in colliding]), volume(colliding)

    def run(item: Index) -> None:
        own, step = unflatten(item, [count, walk.steps])

        def visit(current: Value) -> tuple[Value, Value]:
            number = g.variable("update", count)
            g.known[number] = current
            here = _at_update(walk, step, colliding, number.index)
            _update(g, walk.arranged.store(node.store).rewritten(here), node.combine)
            following = here(walk.arranged(node.following))
            return g.value(following.differs(NO_UPDATE)), g.value(following)

        with g.where(_at_update(walk, step, colliding, own)(walk.arranged(node.head)).equals(_word(own))):
            g.repeat_while(g.index(own), visit)

    return _Way(count * walk.steps, run)


def _word(index: Index) -> Expr:
    return cast(index_value(index), "i32")
