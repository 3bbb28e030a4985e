"""Kernels with a loop that must run in order, and guards."""

from ..codegen.arithmetic import convert
from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import Rewriter
from ..loops.index import ZERO, Index, ceil_div
from ..loops.nodes import Check, Scan, Scatter, Store, identity
from .emitter import CpuEmitter

_SCATTER_BLOCK = 256


def emit_check(e: CpuEmitter, node: Check) -> None:
    """The first guard to fail is the one reported: a later one may only be its consequence."""
    assert e.site.status is not None
    with (
        e.shared_nest(node.variables, volume(node.variables) * 2),
        e.when(e.value(~node.holds)),
        e.when(e.no_guard_failed()),
    ):
        e.store(e.site.status, ZERO, e.constant(e.site.code, "i32"))


def emit_scatter(e: CpuEmitter, node: Scatter) -> None:
    def update(store: Store) -> None:
        value = e.value(store.value)
        if node.combine:
            value = e.combine(node.combine, e.load(store.buffer, store.address), value)
        e.store(store.buffer, store.address, value)

    colliding = [loop for loop in node.variables if loop not in node.independent]
    inner = next((loop for loop in node.independent if node.store.address.stride(loop) == 1), None)
    outer = [loop for loop in node.independent if loop != inner]
    if inner is None:
        with e.shared_nest(outer, volume(node.variables) * 3), e.nest(colliding):
            update(node.store)
        return
    block = e.variable("block", ceil_div(inner.extent, _SCATTER_BLOCK))

    def update_vector(position: Index) -> None:
        update(node.store.rewritten(Rewriter({inner: block.index * _SCATTER_BLOCK + position})))

    with e.shared_nest([*outer, block], volume(node.variables) // 2), e.nest(colliding):
        e.vectors(e.block(block.index, _SCATTER_BLOCK, inner.extent), e.machine.lanes, update_vector)


def emit_scan(e: CpuEmitter, node: Scan) -> None:
    store = node.store
    # As eager does, which keeps a long sum exact to rounding.
    dtype = "f64" if store.value.dtype == "f32" else store.value.dtype

    def step(totals: list[Value]) -> list[Value]:
        total = e.combine(node.reduction, totals[0], convert(e, e.value(store.value), dtype))
        e.store(store.buffer, store.address, convert(e, total, store.value.dtype))
        return [total]

    with e.shared_nest([loop for loop in node.variables if loop != node.axis], volume(node.variables) * 4):
        e.fold(node.axis, [e.value(identity(node.reduction, dtype))], step)
