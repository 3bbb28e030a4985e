"""table += scale * scatter(zeros, ...) -> the same arithmetic on only the elements that the scatter reaches.

This is how an embedding is trained. The result is exact, since what collides is still summed first.
"""

from collections.abc import Mapping

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Rewriter, load, substitute
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Map, Node, Scatter, Store
from ..loops.program import Program
from ..step import Decline

# Each element that is reached is visited four times, and at a scattered address.
_LEAST_SPARSITY = 8


def sparse_updates(program: Program, backend: Backend, log: Log) -> None:
    producers, readers, escaping = program.producers(), program.readers(), program.escaping
    replaced: dict[Node, list[Node]] = {}
    for old, new in program.updates.items():
        update = producers.get(new)
        if not isinstance(update, Map) or not update.is_plain or update in replaced or old.shape != new.shape:
            continue
        for source in update.reads:
            is_private = readers[source] == [update] and source not in escaping
            found = _narrowed(update, old, producers.get(source), producers, is_private)
            if isinstance(found, Decline):
                log.declined(update, found.reason)
            elif found:
                replaced |= found
                log.applied(update, "elements reached")
                break
    program.nodes = [each for node in program.nodes for each in replaced.get(node, [node])]


def _narrowed(
    update: Map, old: Buffer, scatter: Node | None, producers: Mapping[Buffer, Node], is_private: bool
) -> dict[Node, list[Node]] | Decline | None:
    """What replaces the update, and the filling of the scatter's target."""
    if not isinstance(scatter, Scatter) or (blank := scatter.store.buffer.overwrites) is None:
        return None
    filling, (store,) = producers[blank], update.stores
    if not isinstance(filling, Map) or (background := filling.stores[0].value).op != "const":
        return None
    if blank.shape != old.shape:
        return None
    if not is_private:
        return Decline("the scatter's result has another user")
    if volume(scatter.variables).example * _LEAST_SPARSITY > old.numel.example:
        return Decline(f"the scatter may reach more than one element in {_LEAST_SPARSITY}")
    elsewhere = Rewriter(exprs={load(scatter.store.buffer, store.indices): background})(store.value)
    if elsewhere is not load(old, store.indices):
        return Decline("the update also changes elements that the scatter does not reach")

    points, reached = scatter.variables, scatter.store.indices
    value = substitute(store.value, dict(zip(update.variables, reached, strict=True)))
    changed = Store(Buffer(extents_of(points), old.dtype), indices_of(points), value)
    # The copy vanishes when the update is made in place.
    copy = store.buffer.overwrites = Buffer(old.shape, old.dtype)

    def written(store: Store, source: Node) -> Scatter:
        """Points that collide write the same value, so their order does not matter."""
        return Scatter(points, store, None, points, origins=source.origins)

    return {
        filling: [],
        scatter: [written(Store(blank, reached, background), filling), scatter],
        update: [
            Map(points, [changed], origins=update.origins),
            Map(update.variables, [Store(copy, store.indices, elsewhere)], origins=update.origins),
            written(Store(store.buffer, reached, changed.target), update),
        ],
    }


PASS = LoopPass("sparse-updates", sparse_updates, optional=True)
