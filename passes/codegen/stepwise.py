"""What one point of a Segments or Deal node does, on any target."""

from collections.abc import Callable, Mapping

from ..loops.expr import Expr, Rewriter, apply, cast, index_value, lookup
from ..loops.index import Index, Var
from ..loops.nodes import Store, identity
from ..loops.stepwise import Deal, Segments
from .arithmetic import convert
from .emitter import Emitter
from .writer import Value


def reduce_segment(
    e: Emitter, node: Segments, at: Rewriter, width: int | None = None, each: Callable[[], None] | None = None
) -> None:
    """`at` names the point, which may be `width` lanes. `each` runs once for each turn of the place."""
    store = node.store.rewritten(at)

    def bound(value: Expr) -> Value:
        clamped = apply("min", apply("max", at(value), 0), index_value(node.place.extent))
        return convert(e, e.value(clamped), e.counter_dtype)

    def step(place: Value, totals: list[Value]) -> list[Value]:
        e.known[node.place] = place
        if each:
            each()
        return [e.combine(node.reduction, totals[0], e.value(store.value))]

    nothing = e.broadcast(e.value(identity(node.reduction, store.value.dtype)), width)
    e.store(store.buffer, store.address, e.for_range(bound(node.start), bound(node.stop), [nothing], step)[0])


def deal(e: Emitter, node: Deal, point: Mapping[Var, Index]) -> None:
    turn = e.variable("turn", node.axis.extent)
    at = Rewriter({**point, node.axis: node.axis.extent - 1 - turn.index})
    counter, store = node.counter.rewritten(at), node.store.rewritten(at)

    def step(_: list[Value]) -> list[Value]:
        with e.when(e.value(at(node.inside))):
            left = e.wrap(e.load(counter.buffer, counter.address)) - 1
            e.store(counter.buffer, counter.address, e.value(left))
            place = lookup(cast(left, "i64"), store.buffer.shape[-1])
            e.store_all([Store(store.buffer, (*store.indices[:-1], place), store.value)])
        return []

    e.fold(turn, [], step)
