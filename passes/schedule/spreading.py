"""Two ways to restate attention that has few queries, as in decoding. Each back end decides when."""

from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import TypeGuard

from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of
from ..loops.expr import Expr, Rewriter, apply, load, nonneg, positions, select
from ..loops.functions import combine, softmax_scale, softmax_shift
from ..loops.index import Apply, Var
from ..loops.loop_pass import Replacement
from ..loops.nodes import Attention, AttentionGradient, Map, Node, Store


def is_forward(node: Node) -> TypeGuard[Attention]:
    return isinstance(node, Attention) and not isinstance(node, AttentionGradient) and node.parts == 1


def heads_in_group(node: Attention) -> int:
    """The longest runs of batches that read the same keys and values."""
    atoms = [atom for index in positions([node.keys, node.values]) for atom in index.nested_atoms()]
    divisors = {a.operands[1].static for a in atoms if isinstance(a, Apply) and node.batch in a.variables}
    for heads in sorted(filter(None, {*divisors, node.batch.extent.static}), reverse=True):
        group, head = Var("group", node.batch.extent // heads), Var("head", heads)
        split = Rewriter({node.batch: group.index * heads + head.index})
        if (
            node.batch.extent % heads == 0
            and head not in split(node.keys).variables | split(node.values).variables
        ):
            return heads
    return 1


def with_shared_keys(node: Attention, heads: int) -> Replacement:
    """Heads that have the same keys and values become rows of one head, which reads those once."""
    batch, m = Var(node.batch.name, node.batch.extent // heads), Var(node.m.name, node.m.extent * heads)
    grouped = replace(node, batch=batch, m=m)
    # The heads of one query are neighbours, so a causal mask hides as much from a tile as it can.
    grouped.rewrite(Rewriter({node.batch: batch.index * heads + m.index % heads, node.m: m.index // heads}))
    return Replacement("shared keys", [grouped])


def in_parts(node: Attention, parts: int) -> Replacement:
    """Each part takes some of the keys, and another node joins them: a row is summed in another order."""
    batch = Var(node.batch.name, node.batch.extent * parts)
    part = replace(node, batch=batch, stores=[], parts=parts, safe=True)
    part.rewrite(Rewriter({node.batch: batch.index // parts}))

    def of_each_part(slot: Expr, *loops: Var) -> list[Expr]:
        buffer = Buffer(extents_of((batch, *loops)), node.dtype)
        part.stores.append(Store(buffer, indices_of((batch, *loops)), slot))
        return [load(buffer, [node.batch.index * parts + p, *indices_of(loops)]) for p in range(parts)]

    results = of_each_part(node.result, node.m, node.n)
    peaks, totals = of_each_part(node.largest, node.m), of_each_part(node.total, node.m)
    largest = reduce(partial(combine, "max_of_numbers"), peaks)
    shift = softmax_shift(largest, safe=True)
    shares = [
        total * apply("exp_nonpositive", peak - shift) for peak, total in zip(peaks, totals, strict=True)
    ]
    total = reduce(add, shares)
    result = reduce(add, (share * result for share, result in zip(shares, results, strict=True)))
    result *= select(nonneg(node.key.extent - 1), softmax_scale(total, node.safe), 0)
    joined = Rewriter(exprs={node.result: result, node.largest: largest, node.total: total})
    maps = [
        Map((node.batch, node.m, *loops), [store.rewritten(joined) for store in stores], origins=node.origins)
        for loops, stores in (((node.n,), node.result_stores), ((), node.row_stores))
        if stores
    ]
    return Replacement("keys in parts", [part, *maps])
