"""Restates a scatter whose updates may collide, so that its work grows only with their number.

The last write to an element still wins. Floats may be combined in another order.
"""

from ...loops import dtypes
from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of, volume
from ...loops.expr import cast, const, index_value, load, lookup, substitute
from ...loops.index import flatten, unflatten
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Node, Scatter, Store
from ...loops.program import Program
from ...step import Decline
from ..backend import GpuBackend
from ..collisions import NO_UPDATE, Link, Listed, colliding_loops, has_few_collisions
from ..device import Device


def restate_scatters(program: Program, backend: GpuBackend, log: Log) -> None:
    replace_nodes(program, log, lambda node: _restated(node, backend.gpu))


def _restated(node: Node, device: Device) -> Replacement | Decline | None:
    if not isinstance(node, Scatter) or not colliding_loops(node):
        return None
    if has_few_collisions(node):
        return Decline("so few updates are applied in order")
    if node.combine is None:
        return Replacement("last update wins", _last_update_wins(node))
    if _has_atomics(node.store.buffer.dtype, node.combine, device):
        return Decline("the device combines them atomically")
    return Replacement("updates in lists", _through_lists(node))


def _has_atomics(dtype: str, reduction: str, device: Device) -> bool:
    """Those of 64 bits are optional on Vulkan. One on a narrow type would touch its neighbours' bytes."""
    wide = {"i64": ("add", "max", "min"), "f64": ("add",)} if device.api == "cuda" else {}
    return dtypes.SIZES[dtype] == 4 or reduction in wide.get(dtype, ())


class _Cells:
    """A 32-bit cell for each set of elements that the same updates reach, such as a row."""

    def __init__(self, node: Scatter) -> None:
        indices = node.store.indices
        self.colliding = colliding_loops(node)
        moving = [index for index in indices if not index.variables.isdisjoint(self.colliding)]
        deciding = {*self.colliding, *(loop for index in moving for loop in index.variables)}
        axes = [axis for axis, index in enumerate(indices) if not index.variables.isdisjoint(deciding)]
        deciding |= {loop for axis in axes for loop in indices[axis].variables}
        self.loops = tuple(loop for loop in node.variables if loop in deciding)
        self.independent = tuple(loop for loop in self.loops if loop not in self.colliding)

        shape = tuple(node.store.buffer.shape[axis] for axis in axes)
        place, blank = tuple(indices[axis] for axis in axes), Buffer(shape, "i32")
        # Only the cells that are reached, of which there may be far fewer than of all.
        cleared = Store(blank, place, const(NO_UPDATE, "i32"))
        self.clear = Scatter(self.loops, cleared, None, self.loops, origins=node.origins)
        number = cast(index_value(flatten(indices_of(self.colliding), extents_of(self.colliding))), "i32")
        self.entry = Store(Buffer(shape, "i32", overwrites=blank), place, number)


def _last_update_wins(node: Scatter) -> list[Node]:
    """Finds the last update to each element first, so that updates that collide all write its value."""
    cells, store = _Cells(node), node.store
    latest = Scatter(cells.loops, cells.entry, "max", cells.independent, origins=node.origins)
    winner = lookup(cast(cells.entry.target, "i64"), volume(cells.colliding))
    digits = unflatten(winner, extents_of(cells.colliding))
    value = substitute(store.value, dict(zip(cells.colliding, digits, strict=True)))
    written = Store(store.buffer, store.indices, value)
    return [cells.clear, latest, Scatter(node.variables, written, None, node.variables, origins=node.origins)]


def _through_lists(node: Scatter) -> list[Node]:
    """Links the updates to each element, which takes only 32-bit atomics, for one thread to apply."""
    cells, origins = _Cells(node), node.origins
    links, here = Buffer(extents_of(cells.loops), "i32"), indices_of(cells.loops)
    following = Store(links, here, cells.clear.store.target)
    link = Link(cells.loops, cells.entry, None, cells.independent, following, origins=origins)
    same = (node.variables, node.store, node.combine, node.independent)
    return [cells.clear, link, Listed(*same, cells.entry.target, load(links, here), origins=origins)]


PASS = LoopPass("restate-scatters", restate_scatters)
