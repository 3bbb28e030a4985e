"""Updates at positions that come from data, in parallel even where they collide."""

from ..codegen.arithmetic import operation
from ..loops import dtypes
from ..loops.domain import extents_of, volume
from ..loops.expr import Rewriter, cast, positions
from ..loops.functions import combine
from ..loops.index import Index, Var, as_index, total, unflatten
from ..loops.nodes import Scatter, Store
from ..schedule.layout import main_addresses
from .elementwise import thread_for_each
from .emitter import GpuEmitter, power_of_two
from .walk import walk_of

# Up to this many updates to a line are applied in order, which makes a sum repeatable.
MOST_ORDERED = 512


def colliding_loops(node: Scatter) -> list[Var]:
    return [loop for loop in node.variables if loop not in node.independent and loop.extent != 1]


def generate_scatter(g: GpuEmitter, node: Scatter) -> None:
    colliding = colliding_loops(node)
    is_atomic = (
        node.combine is not None
        and dtypes.SIZES[node.store.buffer.dtype] == 4
        and volume(colliding).example > MOST_ORDERED
    )
    parallel = [loop for loop in node.variables if is_atomic or loop not in colliding]
    everything = [node.store.address, *node.store.indices, *positions(node.exprs)]
    walk = walk_of(parallel, everything, [*main_addresses(node.loads), node.store.address])
    if colliding and not is_atomic:
        busy = g.device.processors * 1024 // max(walk.steps.example, 1)
        owners = power_of_two(min(busy, volume(colliding).example // 2))
        with thread_for_each(g, walk.steps * owners) as item:
            owner, step = unflatten(item, [as_index(owners), walk.steps])
            _update_in_order(g, node, node.store.rewritten(Rewriter(walk.at(step))), owner, owners)
        return
    with thread_for_each(g, walk.steps) as step:
        store = node.store.rewritten(Rewriter(walk.at(step)))
        if is_atomic and node.combine is not None:
            g.combine_atomically(node.combine, store.buffer, store.address, g.value(store.value))
        else:
            _update(g, store, node.combine)


def _update(g: GpuEmitter, store: Store, reduction: str | None) -> None:
    value = (
        store.value
        if reduction is None
        else combine(reduction, store.target, cast(store.value, store.target.dtype))
    )
    g.store_all([Store(store.buffer, store.indices, value)])


def _update_in_order(g: GpuEmitter, node: Scatter, store: Store, owner: Index, owners: int) -> None:
    """Each element has one owner, a thread that looks at every update and applies those that are its own."""
    colliding = colliding_loops(node)
    g.require_narrow(volume(colliding))

    def visit(number: Index) -> None:
        here = Rewriter(dict(zip(colliding, unflatten(number, extents_of(colliding)), strict=True)))
        moving = total(here.index(i) for i in store.indices if not i.variables.isdisjoint(colliding))
        with g.when(operation(g, "eq", g.index(moving % owners), g.index(owner))):
            _update(g, store.rewritten(here), node.combine)

    g.each(volume(colliding), visit)
