"""Products of a model that is already quantised: its weights are bytes, which the graph turns into floats."""

from functools import reduce

from ..._base.encodings import GROUP, PANEL, zero_of
from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Expr, Rewriter, apply, cast, const, guarded, nonneg, substitute, walk
from ..loops.index import ONE, ZERO, Index, Var, ceil_div, minimum, unflatten
from ..loops.nodes import Contraction, Map, Node, Store
from ..loops.quantised import QuantisedProduct, groups_of, scale_at, step_of, word_at
from ..schedule.inline import cost
from ..step import Decline
from .layers import FEWEST_COLUMNS, LEAST_DEPTH, Narrowed, with_batches_as_rows
from .sources import Sources

_MOST_DECODING = 6
_WIDENED = Decline("its weight is too costly to decode at each call, so it is widened at load")


def narrow_quantised(node: Contraction, precision: str | None, sources: Sources) -> Narrowed | Decline | None:
    """The other operand is rounded only if `precision` says so."""
    is_left = sources.is_constant(node.lhs)
    if is_left == sources.is_constant(node.rhs):
        return None
    n, operand = (node.m, node.lhs) if is_left else (node.n, node.rhs)
    weight = sources.expanded(operand, volume([n, *node.k]).example)
    whole = [each for each in weight.loads if _spans(each, n, node) and not dtypes.is_float(each.dtype)]
    if not whole or any(each.dtype == "bool" for each in whole):
        return None
    is_cheap = cost(weight) <= _MOST_DECODING and not any(each.address.lookups for each in weight.loads)
    if not is_cheap or any(dtypes.bits(each.dtype) > 8 for each in whole):
        return _WIDENED
    name = whole[0].buffer.name
    if precision in ("int8", "int4") and (nodes := _in_whole_numbers(node, is_left, weight, whole[0])):
        return Narrowed(nodes[-1], name, "int8", ahead=tuple(nodes[:-1]))
    node.lhs, node.rhs = (weight, node.rhs) if is_left else (node.lhs, weight)
    return Narrowed(node, name, "int8", "the kernel decodes the graph's own bytes, and multiplies floats")


def _spans(read: Expr, n: Var, node: Contraction) -> bool:
    return n in read.variables and not read.variables.isdisjoint(node.k)


def _scale_of(weight: Expr, whole: Expr) -> Expr | None:
    """The factor by which `weight` is the signed byte `whole`, if it is nothing more."""
    while roundings := [each for each in walk([weight]) if each.op == "round_to"]:
        weight = Rewriter(exprs={each: each.args[0] for each in roundings})(weight)
    number = cast(whole, "f32")
    if whole.dtype != "i8" or weight is number:
        return const(1, "f32") if whole.dtype == "i8" else None
    factors = [each for each in weight.args if each is not number] if weight.op == "mul" else []
    return factors[0] if len(factors) == 1 and whole not in factors[0].loads else None


def _in_whole_numbers(node: Contraction, is_left: bool, weight: Expr, whole: Expr) -> list[Node] | None:
    """Nests that lay the bytes and their scales out as `precision` stores them, and then the product."""
    m, n, lhs = (node.n, node.m, node.rhs) if is_left else (node.m, node.n, node.lhs)
    own_batch = node.batch if node.batch in weight.variables else Var("b", ONE)
    k = (*(loop for loop in node.k[:-1] if loop.extent != 1), node.k[-1])
    if (scale := _scale_of(weight, whole)) is None or node.starts is not None or node.dtype != "f32":
        return None
    is_static = volume([own_batch, n, *k]).static is not None
    if not is_static or k[-1].extent.example < LEAST_DEPTH or n.extent.example < FEWEST_COLUMNS:
        return None
    shape = [*extents_of(k[:-1]), groups_of(k[-1])]
    panel, column = Var("panel", ceil_div(n.extent, PANEL)), Var("column", PANEL)
    group, word = Var("group", volume(k[:-1]) * shape[-1]), Var("word", GROUP // 4)
    *taps, part = unflatten(group.index, shape)

    def at(value: Expr, step: Index) -> Expr:
        places = dict(zip(k, [*taps, part * GROUP + step], strict=True))
        return substitute(value, places | {n: minimum(panel.index * PANEL + column.index, n.extent - 1)})

    if (inside := Var("step", GROUP)) in at(scale, inside.index).variables:
        return None
    steps = [4 * word.index + byte for byte in range(4)]
    padded = (guarded(nonneg(k[-1].extent - 1 - part * GROUP - step), at(whole, step), 0) for step in steps)
    stored = (cast(cast(each, "i32") + zero_of(8), "u32") for each in padded)
    packed = reduce(Expr.__or__, (apply("shl", each, 8 * byte) for byte, each in enumerate(stored)))
    words = Buffer(
        (own_batch.extent, panel.extent, group.extent * word.extent, column.extent), "u32", order=(0, 1, 2, 3)
    )
    place = (own_batch.index, panel.index, group.index * word.extent + word.index, column.index)
    loops = (own_batch, panel, Var("one", ONE) if scale.variables.isdisjoint(k) else group, column)
    scales = Buffer(extents_of(loops), "f32", order=(0, 1, 2, 3))
    read = (own_batch.index, n.index, step_of(k))
    product = QuantisedProduct(
        node.batch, m, n, "f32", node.stores, k, 8, lhs, word_at(words, *read, 8), scale_at(scales, *read)
    )
    nodes: list[Node] = [
        Map((own_batch, panel, group, word, column), [Store(words, place, packed)]),
        Map(loops, [Store(scales, indices_of(loops), at(scale, ZERO))]),
        with_batches_as_rows(product) if own_batch != node.batch else product,
    ]
    for each in nodes:
        each.origins = node.origins
    return nodes
