"""Fits attention with few queries, as in decoding, to a GPU.

Heads that have the same keys and values become rows of one head, which reads those once. Then, if there
are still few workgroups, several share out the keys, and another kernel joins what they found: a row is
summed in another order.
"""

import math
from dataclasses import replace
from functools import partial, reduce
from operator import add

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of
from ...loops.expr import Expr, Rewriter, apply, load, nonneg, positions, select
from ...loops.functions import combine, softmax_scale, softmax_shift
from ...loops.index import Apply, Var
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Attention, AttentionGradient, Map, Node, Store
from ...loops.program import Program
from ...step import Decline
from ..backend import GpuBackend

_TILE_ROWS = 64
_SHORTEST_PART = 256
_MOST_PARTS = 32


def spread_attention(program: Program, backend: GpuBackend, log: Log) -> None:
    replace_nodes(program, log, _with_shared_keys)
    replace_nodes(program, log, partial(_in_parts, workgroups=backend.parallelism))


def _is_forward(node: Node) -> bool:
    return isinstance(node, Attention) and not isinstance(node, AttentionGradient) and node.parts == 1


def _with_shared_keys(node: Node) -> Replacement | Decline | None:
    if not _is_forward(node):
        return None
    assert isinstance(node, Attention)
    if (heads := _heads_in_group(node)) == 1:
        return None
    if node.m.extent.example >= 2 * _TILE_ROWS:
        return Decline("each head fills its tiles with rows of its own")
    batch, m = Var(node.batch.name, node.batch.extent // heads), Var(node.m.name, node.m.extent * heads)
    grouped = replace(node, batch=batch, m=m)
    # The heads of one query are neighbours, so a causal mask hides as much from a tile as it can.
    grouped.rewrite(Rewriter({node.batch: batch.index * heads + m.index % heads, node.m: m.index // heads}))
    return Replacement("shared keys", [grouped])


def _heads_in_group(node: Attention) -> int:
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


def _in_parts(node: Node, workgroups: int) -> Replacement | Decline | None:
    if not _is_forward(node) or node.at_load:
        return None
    assert isinstance(node, Attention)
    busy = node.batch.extent.example * math.ceil(node.m.extent.example / _TILE_ROWS)
    most = min(node.key.extent.example // _SHORTEST_PART, _MOST_PARTS)
    if most < 2 or node.m.extent.example > _TILE_ROWS:
        return None
    if (parts := min(workgroups // max(busy, 1), most)) < 2:
        return Decline("it has enough heads to keep the device busy")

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


PASS = LoopPass("spread-attention", spread_attention, optional=True)
