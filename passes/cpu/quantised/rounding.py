"""Rounds activations to 8 bits, a group at a time."""

from collections.abc import Sequence
from functools import reduce

from ...._base.encodings import GROUP, zero_of
from ...._base.errors import UsageError
from ...codegen.arithmetic import convert, operation, reinterpret
from ...codegen.writer import Value
from ...loops.domain import volume
from ...loops.expr import Rewriter, bitcast, guarded, nonneg
from ...loops.index import Index, Var, as_index, ceil_div
from ...loops.nodes import Store
from ...loops.quantised import magnitude, scale_and_inverse
from ..arrangement import operations
from ..emitter import CpuEmitter
from ..intrinsics import as_vector_of
from .nodes import BLOCK, OFFSET, SCALE, WORDS, Rounding

# Adding this rounds to the nearest whole number, ties to even, which is then the low bits of the sum.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_CYCLES_FOR_A_GROUP = 16


def check_blocks(store: Store, depth: Var) -> None:
    shape, indices = store.buffer.shape[-2:], store.indices[-2:]
    if shape != (ceil_div(depth.extent, GROUP), BLOCK) or indices != (depth.index // GROUP, 0):
        raise UsageError(f"rounded values go in blocks of {BLOCK} words, as in blocks[i, k // {GROUP}, 0]")


def emit_rounding(e: CpuEmitter, node: Rounding) -> None:
    *rows, depth = node.variables
    check_blocks(node.store, depth)
    work = _CYCLES_FOR_A_GROUP + operations([node.store]) * GROUP // e.machine.lanes
    with e.shared_nest(rows, volume(rows) * ceil_div(depth.extent, GROUP) * work):
        round_line(e, depth, node.store)


def round_line(e: CpuEmitter, depth: Var, store: Store) -> None:
    """All the groups along `depth`, at one point of any other loops."""
    whole, rest = e.variable("group", depth.extent // GROUP), depth.extent % GROUP
    if whole.extent != 0:
        with e.nest([whole]):
            _round_group(e, depth, store, whole.index * GROUP, as_index(GROUP))
    if rest != 0:
        with e.scope() if rest.static else e.when(e.value(nonneg(rest - 1))):
            _round_group(e, depth, store, whole.extent * GROUP, rest)


def _round_group(e: CpuEmitter, depth: Var, store: Store, first: Index, count: Index) -> None:
    lanes, values = e.machine.lanes, []
    with e.vector(lanes) as lane:
        for start in range(0, GROUP, lanes):
            inside = nonneg(count - 1 - start - lane)
            value = guarded(inside, Rewriter({depth: first + start + lane})(store.value), 0)
            values.append(e.broadcast(e.value(value), lanes))
        write_block(e, values, store, Rewriter({depth: first}).index(store.address))


def write_block(e: CpuEmitter, values: Sequence[Value], store: Store, address: Index) -> None:
    """`values` are the vectors of one group."""
    sizes = [e.value(magnitude(e.wrap(value))) for value in values]
    largest = e.across_lanes("max", reduce(lambda a, b: operation(e, "max", a, b), sizes))
    scale, inverse = scale_and_inverse(e.wrap(largest))
    parts = [e.value(bitcast(e.wrap(value) * inverse + _ROUNDER, "i32")) for value in values]
    total = e.wrap(e.across_lanes("add", reduce(lambda a, b: operation(e, "add", a, b), parts)))
    while len(parts) > 1:
        parts = [
            e.shuffle(a, b, range(2 * (a.width or 1))) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    with e.vector(WORDS) as word:
        e.store(store.buffer, address + word, as_vector_of(e, convert(e, parts[0], "i8"), "f32"))
    e.store(store.buffer, address + SCALE, e.value(scale))
    offset = (total - GROUP * _ROUNDER_BITS) * -zero_of(8)
    e.store(store.buffer, address + OFFSET, reinterpret(e, e.value(offset), "f32"))
