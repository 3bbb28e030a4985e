"""Layers of a model that is already quantised: its weights are bytes, which the graph turns into floats."""

from collections.abc import Collection, Sequence

from ..loops import dtypes
from ..loops.domain import indices_of, variables_for, volume
from ..loops.expr import Expr, Rewriter, load, substitute
from ..loops.index import Var
from ..loops.nodes import Contraction, Map, Node, Reduce
from ..schedule.inline import cost
from ..step import Decline
from .affine import as_affine
from .integer_products import in_exact_parts
from .layers import Narrowed
from .scaled_products import in_whole_numbers, varies_within_groups
from .sources import Sources

_MOST_DECODING = 6
_WIDENED = Decline("its weight is too costly to decode at each call, so it is widened at load")
_NO_KERNEL = Decline("no kernel of whole numbers takes its shape or types, so its weight is widened at load")


def narrow_quantised(node: Node, precision: str | None, sources: Sources) -> Narrowed | Decline | None:
    """`node` is a product or an embedding. Its other operand is rounded only if `precision` says so."""
    if isinstance(node, Contraction):
        return _product(node, precision in ("int8", "int4"), sources)
    if isinstance(node, Reduce):
        return _sum_of_products(node, sources)
    return _table(node, sources) if isinstance(node, Map) else None


def _whole_loads(weight: Expr, size: int, depth: Collection[Var]) -> list[Expr]:
    """Those of integers that are about as many as the weight's elements, unlike its zero points."""
    return [
        each
        for each in weight.loads
        if not dtypes.is_float(each.dtype)
        and each.dtype != "bool"
        and each.buffer.nbytes.example * 8 >= size
        and not each.variables.isdisjoint(depth)
    ]


def _is_cheap(weight: Expr, whole: Sequence[Expr]) -> bool:
    is_small = cost(weight) <= _MOST_DECODING and not any(each.address.lookups for each in weight.loads)
    return is_small and dtypes.bits(max(whole, key=lambda each: each.buffer.numel.example).dtype) <= 8


def _replaced(node: Node, nodes: Sequence[Node], name: str, bits: int) -> Narrowed:
    for each in nodes:
        each.origins = node.origins
    return Narrowed(nodes[-1], name, f"int{bits}", ahead=tuple(nodes[:-1]))


def _product(node: Contraction, may_round: bool, sources: Sources) -> Narrowed | Decline | None:
    is_left = sources.is_constant(node.lhs)
    if is_left == sources.is_constant(node.rhs):
        return None
    n, operand = (node.m, node.lhs) if is_left else (node.n, node.rhs)
    size, varies = volume([n, *node.k]).example, varies_within_groups(node.k[-1])
    weight = sources.expanded(operand, size)
    if not (whole := [each for each in _whole_loads(weight, size, node.k) if n in each.variables]):
        return None
    name, affine = sources.name_of(whole[0].buffer), as_affine(weight, varies)
    unpacking = sources.expanded(weight, size // 4, past_bytes=True)
    if (halves := as_affine(unpacking, varies)) and halves.bits == 4:
        weight, affine = unpacking, halves
    if affine and (nodes := in_whole_numbers(node, is_left, affine, may_round, sources)):
        return _replaced(node, nodes, name, affine.bits)
    if not _is_cheap(weight, _whole_loads(weight, size, node.k) or whole):
        return _WIDENED
    node.lhs, node.rhs = (weight, node.rhs) if is_left else (node.lhs, weight)
    reason = "the kernel decodes the graph's own bytes, and multiplies floats"
    return Narrowed(node, name, f"int{affine.bits if affine else 8}", reason)


def _sum_of_products(node: Reduce, sources: Sources) -> Narrowed | Decline | None:
    value = node.store.value
    if value.op != "mul" or sum(map(sources.is_constant, value.args)) != 1:
        return None
    operands = sorted(value.args, key=sources.is_constant)
    sizes = [max((read.buffer.numel.example for read in each.loads), default=0) for each in operands]
    lhs, rhs = map(sources.expanded, operands, sizes)
    whole = [each for each in _whole_loads(rhs, sizes[1], node.reduced) if dtypes.bits(each.dtype) <= 8]
    if not whole or dtypes.bits(value.dtype) <= 8:
        return None
    nodes = in_exact_parts(node, lhs, rhs)
    return _NO_KERNEL if nodes is None else _replaced(node, nodes, sources.name_of(whole[0].buffer), 8)


def _table(node: Map, sources: Sources) -> Narrowed | Decline | None:
    """Only the rows that are looked up are decoded."""
    read = node.stores[0].value
    if read.op != "load" or not sources.is_known(read.buffer):
        return None
    size, variables = read.buffer.numel.example, variables_for(read.buffer.shape, "t")
    value = sources.expanded(load(read.buffer, indices_of(variables)), size)
    whole = [each for each in _whole_loads(value, size, variables) if dtypes.bits(each.dtype) <= 8]
    if not whole:
        return None
    if any(each.buffer.nbytes.example >= 2 * size for each in value.loads):
        return _WIDENED
    node.rewrite(Rewriter(exprs={read: substitute(value, dict(zip(variables, read.indices, strict=True)))}))
    return Narrowed(node, sources.name_of(whole[0].buffer), "int8")
