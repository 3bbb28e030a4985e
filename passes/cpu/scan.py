"""Running sums and the like: with a line in each lane, or else along one line, a vector at a time."""

from ..codegen.arithmetic import convert
from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.domain import volume
from ..loops.expr import Rewriter
from ..loops.index import Index, Var, ceil_div
from ..loops.nodes import Scan, Store, identity
from .emitter import CpuEmitter
from .lanes import narrowed

_REGISTERS = 4
_SHORTEST_IN_VECTORS = 8


def emit_scan(e: CpuEmitter, node: Scan) -> None:
    _ScanKernel(e, node).emit()


class _ScanKernel:
    def __init__(self, e: CpuEmitter, node: Scan) -> None:
        self._e, self._node, own = e, node, node.store.value.dtype
        # As eager does, which keeps a long sum exact to rounding.
        self._dtype = "f64" if own == "f32" and node.reduction not in ("max", "min") else own
        self._lanes = e.machine.lanes_of(self._dtype)
        self._neutral = e.value(identity(node.reduction, self._dtype))

    def emit(self) -> None:
        e, node = self._e, self._node
        others = [loop for loop in node.variables if loop != node.axis and loop.extent != 1]
        cycles = volume(node.variables) * (32 if node.reduction == "logaddexp" else 2)
        if across := next((loop for loop in others if node.store.address.stride(loop) == 1), None):
            self._side_by_side(across, [loop for loop in others if loop != across], cycles)
            return
        # In another order, a product could overflow ahead of the zero that ends it.
        is_ordered = node.reduction == "mul" and dtypes.is_float(self._dtype)
        with e.shared_nest(others, cycles):
            if is_ordered or (node.axis.extent.static or _SHORTEST_IN_VECTORS) < _SHORTEST_IN_VECTORS:
                self._in_order(node.store, None)
            else:
                e.vector_fold(
                    node.axis.extent, self._lanes, [e.broadcast(self._neutral, self._lanes)], self._vector
                )

    def _side_by_side(self, across: Var, others: list[Var], cycles: Index) -> None:
        e = self._e
        width = narrowed(_REGISTERS * self._lanes, across.extent, self._lanes)
        step = e.variable("step", ceil_div(across.extent, width))

        def lines(position: Index) -> None:
            self._in_order(self._node.store.rewritten(Rewriter({across: position})), width)

        with e.shared_nest([*others, step], cycles):
            e.one_vector(step.index, across.extent, width, lines)

    def _in_order(self, store: Store, width: int | None) -> None:
        e = self._e

        def step(totals: list[Value]) -> list[Value]:
            total = e.combine(self._node.reduction, totals[0], convert(e, e.value(store.value), self._dtype))
            e.store(store.buffer, store.address, convert(e, total, store.value.dtype))
            return [total]

        e.fold(self._node.axis, [e.broadcast(self._neutral, width)], step)

    def _vector(self, position: Index, before: list[Value]) -> list[Value]:
        """By doubling. Only the last step waits for the vector before."""
        e, reduction, lanes = self._e, self._node.reduction, self._lanes
        store = self._node.store.rewritten(Rewriter({self._node.axis: position}))
        total = e.broadcast(convert(e, e.value(store.value), self._dtype), lanes)
        for distance in (1 << level for level in range(lanes.bit_length() - 1)):
            picks = [lanes + n - distance if n >= distance else n for n in range(lanes)]
            total = e.combine(reduction, e.shuffle(e.broadcast(self._neutral, lanes), total, picks), total)
        total = e.combine(reduction, before[0], total)
        e.store(store.buffer, store.address, convert(e, total, store.value.dtype))
        return [e.shuffle(total, total, [lanes - 1] * lanes)]
