"""Restates nodes in the form that a GPU runs best, before and after fusion."""

import math
from functools import reduce
from operator import add

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Expr, Rewriter, cast, guarded, load, nonneg, substitute
from ..loops.halves import is_exact_in
from ..loops.index import Var, ceil_div, flatten, unflatten
from ..loops.loop_pass import Replacement
from ..loops.nodes import Attention, Contraction, Map, Node, Product, Reduce, Store
from ..loops.quantised import is_decoded
from ..schedule.phases import is_static
from ..step import Decline
from .device import Device
from .hopper.matmul_plan import warpgroup_instruction
from .matmul_plan import ProductPlanner, operands_of, workgroups
from .precision import multiplied_as

_SHORTEST_PART = 512
_MOST_PARTS = 32


def restated(node: Node, device: Device, tf32: bool) -> Replacement | Decline | None:
    operands = node.operands
    if isinstance(node, Attention):
        _move_scales_to_scores(node)
        node.queries, node.keys, node.values = _rounded(node, device, node.queries, node.keys, node.values)
        return Replacement("operands", [node]) if node.operands != operands else None
    if not isinstance(node, Contraction):
        return None
    first = node.stores[0]
    if node.m.extent == 1 and len(node.stores) == 1 and first.value is node.result:
        # One row uses each weight once, so a tile would only add work.
        store = Store(first.buffer, first.indices, node.lhs * node.rhs)
        sums = Reduce((node.batch, node.n), node.k, "add", store, origins=node.origins, at_load=node.at_load)
        return Replacement("dot products", [sums])
    node.lhs, node.rhs = _rounded(node, device, node.lhs, node.rhs)
    rounded = Replacement("operands", [node]) if node.operands != operands else None
    return _split_depth(node, device, tf32) or rounded


def _rounded(node: Product, device: Device, *operands: Expr) -> list[Expr]:
    """Arithmetic that was fused into an operand in half precision is rounded again, as it is in eager."""
    half = node.operand_dtype
    is_native = dtypes.is_half(half) and any(each.operand == half for each in device.instructions)
    return [cast(o, half) if is_native and not is_exact_in(o, half) else o for o in operands]


def _move_scales_to_scores(node: Attention) -> None:
    """(a * q) . k = a * (q . k), which leaves the operands as they are in memory."""

    def peeled(value: Expr) -> Expr:
        scaled = value.args[0] if value.op == "round_to" else value
        if scaled.op not in ("mul", "div") or scaled.args[1].op != "const":
            return value
        if value.op == "round_to" and not is_exact_in(scaled.args[0], value.detail):
            return value
        factor = scaled.args[1]
        node.score = Rewriter(
            exprs={node.dot: node.dot * factor if scaled.op == "mul" else node.dot / factor}
        )(node.score)
        return scaled.args[0]

    node.queries, node.keys = peeled(node.queries), peeled(node.keys)


def _split_depth(node: Contraction, device: Device, tf32: bool) -> Replacement | Decline | None:
    """A deep product with few tiles runs in parts side by side, which the next kernel adds up."""
    _, plan = ProductPlanner(node, device, tf32).best()
    busy = math.prod(size.example for size in workgroups(node, plan.rows, plan.columns))
    depth = volume(node.k)
    parts = min(2 * device.processors // max(busy, 1), depth.example // _SHORTEST_PART, _MOST_PARTS)
    if depth.example < 4 * _SHORTEST_PART or node.at_load or node.starts is not None:
        return None
    if parts < 4:
        return Decline("it is deep, but has enough tiles to keep the device busy")
    taps = _taps_as_parts(node, parts) if warpgroup_instruction(node, device) else ()
    parts = volume(taps).example if taps else parts
    batch = Var("b", node.batch.extent * parts)
    part, own = batch.index % parts, {node.batch: batch.index // parts}
    if taps:
        k, own = node.k[len(taps) :], own | dict(zip(taps, unflatten(part, extents_of(taps)), strict=True))
        lhs, rhs = substitute(node.lhs, own), substitute(node.rhs, own)
    else:
        k = (Var("k", ceil_div(depth, 64 * parts) * 64),)
        position = part * k[0].extent + k[0].index
        lhs, rhs = (
            guarded(nonneg(depth - 1 - position), substitute(side.value, {side.k: position, **own}), 0)
            for side in operands_of(node)
        )
    sums = Buffer(extents_of((batch, node.m, node.n)), node.dtype)
    store = Store(sums, indices_of((batch, node.m, node.n)), node.result)
    total = reduce(
        add, (load(sums, [node.batch.index * parts + p, node.m.index, node.n.index]) for p in range(parts))
    )
    stores = [each.rewritten(Rewriter(exprs={node.result: total})) for each in node.stores]
    steps = [
        Contraction(batch, node.m, node.n, node.dtype, [store], k, lhs, rhs, origins=node.origins),
        Map((node.batch, node.m, node.n), stores, origins=node.origins),
    ]
    return Replacement("depth in parts", steps)


def _taps_as_parts(node: Contraction, parts: int) -> tuple[Var, ...]:
    """The outer loops of k that make about that many parts. TMA can only follow a split between loops."""
    leading = (node.k[:count] for count in range(len(node.k) - 1, 0, -1))
    return next((taps for taps in leading if 1 < (volume(taps).static or 0) <= 3 * parts // 2), ())


def pack_weights(
    node: Contraction, device: Device, tf32: bool, packed: dict[Expr, Expr]
) -> Replacement | Decline | None:
    """Copies, at load, a constant operand that would otherwise be gathered or converted at every call."""
    kind = multiplied_as([node.lhs, node.rhs], device, tf32)
    operand = operands_of(node)[1]
    value = operand.value
    if node.at_load or not value.loads or not value.is_constant:
        return None
    if is_decoded(value):
        return Decline("the kernel decodes the weight, which a copy would widen")
    stored = value.buffer.dtype if value.op == "load" else value.detail if value.op == "round_to" else None
    dtype = kind if dtypes.is_half(kind) else stored or node.dtype
    if operand.is_plain(dtype) or (value.op == "load" and len(node.k) == 1):
        return Decline("the kernel can read the weight as it is")
    batch = [node.batch] if node.batch in value.variables else []
    # The tensor cores read either layout; the others want n contiguous.
    variables = (*batch, *((node.n, operand.k) if kind != node.dtype else (operand.k, node.n)))
    store = Store(Buffer(extents_of(variables), dtype, "derived"), indices_of(variables), value)
    copy = Map(variables, [store], origins=node.origins, at_load=True)
    if not is_static(copy):
        return Decline("the operand depends on a dynamic size")
    is_new = value not in packed
    node.rhs = substitute(
        packed.setdefault(value, store.target), {operand.k: flatten(indices_of(node.k), extents_of(node.k))}
    )
    return Replacement("at load", [copy, node] if is_new else [node])
