"""A long reduction to few results runs in two steps: parts side by side, then the parts' total."""

import math
from collections.abc import Hashable

from ..codegen.backend import Backend
from ..loops import dtypes
from ..loops.buffer import Buffer, Role
from ..loops.domain import extents_of, indices_of, order_loops, step_size, volume
from ..loops.expr import Expr, cast, guarded, index_value, nonneg, select, substitute
from ..loops.functions import at_least
from ..loops.index import Var, ceil_div, maximum, minimum
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Node, Reduce, Store, identity
from ..loops.program import Program
from ..step import Decline
from .layout import main_addresses, preferred_orders


def split_reductions(program: Program, backend: Backend, log: Log) -> None:
    known: dict[Hashable, Expr] = {}

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Reduce):
            return None
        parts = _part_count(node, backend.parallelism)
        if isinstance(parts, Decline):
            return parts
        return Replacement("parts", [*_Parts(node, parts, known).split(), node]) if parts > 1 else None

    replace_nodes(program, log, rule)


def _part_count(node: Reduce, parallelism: int) -> int | Decline:
    rows, length = volume(node.variables).example, volume(node.reduced).example
    addresses = main_addresses(node.loads)
    # Results that lie side by side in the source are computed together, as one vector.
    if addresses and any(step_size(addresses[0], loop) == 1 for loop in node.variables):
        rows, length = math.ceil(rows / 64), length * min(rows, 64)
    if length < 2**15:
        return 1
    if rows >= parallelism and length < 2**20:
        return Decline("it has enough results to keep the device busy")
    return min(max(math.ceil(parallelism / max(rows, 1)), length // 2**18), length // 2**12, 1024)


class _Parts:
    def __init__(self, node: Reduce, wanted: int, known: dict[Hashable, Expr]) -> None:
        self._node, self._known = node, known
        loops = order_loops([loop for loop in node.reduced if loop.extent != 1], main_addresses(node.loads))
        outer = next((loop for loop in loops if loop.extent.example >= wanted), None)
        self._outer = outer = outer or max(loops, key=lambda loop: loop.extent.example)
        size = outer.extent.static
        count = next(
            (n for n in range(wanted, 2 * wanted) if size and size % n == 0), min(wanted, size or wanted)
        )
        self._part, self._inside = Var("part", count), Var(outer.name, ceil_div(outer.extent, count))
        self._steps: list[Node] = []

    def split(self) -> list[Node]:
        """Returns the first steps, and turns the node into the second."""
        node, value = self._node, self._node.store.value
        # Around any other centre, an infinity must give infinity, where this form gives NaN.
        is_square = value.op == "mul" and value.args[0] is value.args[1]
        deviation = value.args[0] if is_square else value
        if (
            node.is_variance
            and deviation.op == "sub"
            and deviation.args[1].variables.isdisjoint(node.reduced)
        ):
            total = self._deviations(deviation.args[0], deviation.args[1], squared=is_square)
        else:
            total = self._of_each(value)
        node.reduced, node.store = (self._part,), Store(node.store.buffer, node.store.indices, total)
        node.is_variance = False
        return self._steps

    def _deviations(self, value: Expr, centre: Expr, squared: bool) -> Expr:
        """Each part is measured from its own mean (Chan, Golub and LeVeque), so it waits for no other."""
        left = self._outer.extent - self._part.index * self._inside.extent
        others = volume(loop for loop in self._node.reduced if loop != self._outer)
        count = cast(index_value(minimum(maximum(left, 0), self._inside.extent) * others), value.dtype)
        mean = self._of_each(value) / at_least(count, 1)
        deviation, shift = value - mean, mean - centre
        if not squared:
            return select(count > 0, count * shift + self._of_each(deviation), 0)
        # The deviations would sum to zero but for the rounding of the mean.
        between = (count * shift + 2 * self._of_each(deviation)) * shift
        return self._of_each(deviation * deviation) + select(count > 0, between, 0)

    def _of_each(self, value: Expr) -> Expr:
        node, outer = self._node, self._outer
        position = self._part.index * self._inside.extent + self._inside.index
        dtype = dtypes.computed(node.store.buffer.dtype)
        inside = nonneg(outer.extent - 1 - position)
        value = guarded(inside, substitute(value, {outer: position}), identity(node.reduction, dtype))
        variables = (self._part, *node.variables)
        reduced = tuple(self._inside if loop == outer else loop for loop in node.reduced)
        if (key := (node.reduction, node.at_load, variables, reduced, value)) not in self._known:
            role: Role = "derived" if node.at_load else "temporary"
            store = Store(Buffer(extents_of(variables), dtype, role), indices_of(variables), value)
            step = Reduce(
                variables, reduced, node.reduction, store, origins=node.origins, at_load=node.at_load
            )
            store.buffer.order = preferred_orders(step)[store.buffer]
            self._steps.append(step)
            self._known[key] = store.target
        return self._known[key]


PASS = LoopPass("split-reductions", split_reductions)
