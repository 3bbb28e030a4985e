"""A product of floats whose weight is whole numbers, shifted and scaled -> a product of those numbers.

With activations (x - zero) * scale and weights w = whole * step + intercept, the sum of their products is
scale * (sum(x * whole * step) + sum(x * intercept) - zero * sum(w)). The last sum is made at load.
"""

from collections.abc import Callable, Sequence

from ..._base.encodings import GROUP
from ..loops.buffer import Buffer
from ..loops.domain import indices_of, variables_for, volume
from ..loops.expr import Expr, Rewriter, cast, const, load, slot, substitute
from ..loops.index import ONE, Var
from ..loops.nodes import Contraction, Map, Node, Reduce, Store, filling
from ..loops.quantised import QuantisedProduct, groups_of, lines_of
from .affine import Affine, as_affine, is_zero
from .layers import FEWEST_COLUMNS, LEAST_DEPTH, with_batches_as_rows
from .repacking import repacked
from .sources import Sources


def varies_within_groups(depth: Var) -> Callable[[Expr], bool]:
    group, step = Var("group", groups_of(depth)), Var("step", GROUP)
    at = Rewriter({depth: group.index * GROUP + step.index})
    return lambda value: step in at(value).variables


def in_whole_numbers(
    node: Contraction, is_left: bool, weight: Affine, may_round: bool, sources: Sources
) -> list[Node] | None:
    """The product comes last. Unless it `may_round` them, its activations must be whole numbers too."""
    m, n, lhs = (node.n, node.m, node.rhs) if is_left else (node.m, node.n, node.lhs)
    parts = (weight.whole, weight.scale, weight.intercept)
    own_batch = node.batch if any(node.batch in part.variables for part in parts) else Var("b", ONE)
    k = (*(loop for loop in node.k[:-1] if loop.extent != 1), node.k[-1])
    if node.starts is not None or node.dtype != "f32" or volume([own_batch, n, *k]).static is None:
        return None
    if k[-1].extent.example < LEAST_DEPTH or n.extent.example < FEWEST_COLUMNS:
        return None
    has_group_intercepts = not weight.intercept.variables.isdisjoint(k)
    if has_group_intercepts and (len(k) > 1 or k[0].extent % GROUP != 0):
        return None
    nodes, zero, scale = [], const(0, "f32"), const(1, "f32")
    if found := _as_bytes(lhs, k, sources):
        stored, lhs, zero, scale = found
        nodes.append(stored)
    elif not may_round:
        return None
    packing, word, step = repacked(weight, own_batch, n, k)
    product = QuantisedProduct(node.batch, m, n, "f32", node.stores, k, weight.bits, lhs, word, step)
    total = product.result
    if not is_zero(weight.intercept):
        total += (_by_groups if has_group_intercepts else _by_rows)(product, weight.intercept, nodes)
    if not is_zero(zero):
        sums = filling((own_batch, n), cast(weight.whole, "f32") * weight.scale + weight.intercept)
        nodes.append(Reduce((own_batch, n), k, "add", sums))
        total -= zero * sums.target
    finish = Rewriter(exprs={product.result: total * scale})
    product.stores = [store.rewritten(finish) for store in product.stores]
    return [*nodes, *packing, with_batches_as_rows(product) if own_batch != node.batch else product]


def _as_bytes(lhs: Expr, k: Sequence[Var], sources: Sources) -> tuple[Node, Expr, Expr, Expr] | None:
    """A nest that stores the whole numbers behind `lhs` as i8, how to read them, their zero and scale."""
    if lhs.op != "load":
        return None
    variables = variables_for(lhs.buffer.shape)
    there = Rewriter(dict(zip(variables, lhs.indices, strict=True)))
    value = sources.expanded(load(lhs.buffer, indices_of(variables)), lhs.buffer.numel.example // 4)
    found = as_affine(value, lambda each: not there(each).variables.isdisjoint(k))
    if found is None or found.has_offset:
        return None
    buffer = Buffer(lhs.buffer.shape, "i8")
    nest = Map(variables, [Store(buffer, indices_of(variables), cast(found.whole, "i8"))])
    return nest, cast(load(buffer, lhs.indices), "f32"), there(found.zero), there(found.scale)


def _by_rows(node: QuantisedProduct, intercept: Expr, nodes: list[Node]) -> Expr:
    """Windows overlap, so each pixel's channels are summed first."""
    ((*lines, depth), value), indices = lines_of(node)
    nodes.append(Reduce(tuple(lines), (depth,), "add", sums := filling(lines, value)))
    total = load(sums.buffer, indices[:-1])
    if len(node.k) > 1:
        nodes.append(
            Reduce((node.batch, node.m), node.k[:-1], "add", sums := filling((node.batch, node.m), total))
        )
        total = sums.target
    return total * intercept


def _by_groups(node: QuantisedProduct, intercept: Expr, nodes: list[Node]) -> Expr:
    """A product in f32, of a 32nd of the depth."""
    (depth,), rows = node.k, (node.batch, node.m)
    group, step = Var("group", groups_of(depth)), Var("step", GROUP)
    sums = filling((*rows, group), substitute(node.lhs, {depth: group.index * GROUP + step.index}))
    columns = (node.batch if node.batch in intercept.variables else Var("b", ONE), group, node.n)
    intercepts = filling(columns, substitute(intercept, {depth: group.index * GROUP}))
    result = filling((*rows, node.n), slot("result", "f32"))
    nodes += [
        Reduce((*rows, group), (step,), "add", sums),
        Map(columns, [intercepts]),
        Contraction(*rows, node.n, "f32", [result], (group,), sums.target, intercepts.target),
    ]
    return result.target
