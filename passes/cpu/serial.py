"""Kernels with a loop that must run in order, and guards."""

from ..codegen.stepwise import deal
from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import Rewriter, substitute
from ..loops.index import ZERO, Index, Var, ceil_div
from ..loops.nodes import Check, Scatter, Store
from ..loops.stepwise import Deal
from .emitter import CpuEmitter
from .packing import runs_along

_SCATTER_BLOCK, _CHECK_BLOCK = 256, 4096


def emit_check(e: CpuEmitter, node: Check) -> None:
    """The first guard to fail is the one reported: a later one may only be its consequence."""
    assert e.site.status is not None
    long = [loop for loop in node.variables if (loop.extent.static or _CHECK_BLOCK) >= e.machine.lanes]
    inner = next((loop for loop in reversed(long) if runs_along(node.holds, loop)), Var("alone", 1))
    block, width = e.variable("block", ceil_div(inner.extent, _CHECK_BLOCK)), e.machine.lanes

    def look(position: Index, failed: list[Value]) -> list[Value]:
        fails = substitute(~node.holds, {inner: block.index * _CHECK_BLOCK + position})
        return [e.combine("max", failed[0], e.broadcast(e.value(fails), width))]

    with e.shared_nest([*(loop for loop in node.variables if loop != inner), block], volume(node.variables)):
        if inner.extent == 1:
            fails = e.value(~node.holds)
        else:
            length = e.block(block.index, _CHECK_BLOCK, inner.extent)
            fails = e.across_lanes(
                "max", e.vector_fold(length, width, [e.constant(0, "bool", width)], look)[0]
            )
        with e.when(fails), e.when(e.no_guard_failed()):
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


def emit_deal(e: CpuEmitter, node: Deal) -> None:
    with e.shared_nest(node.variables, volume(node.loops) * 6):
        deal(e, node, {})
