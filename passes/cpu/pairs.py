"""bf16 products, as products of words that each hold two neighbours along the depth.

A word is declared as f32, so tiles, blocks and copies are those of f32, with half the depth.
"""

from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, order_loops, volume
from ..loops.expr import Expr, apply, bitcast, cast, guarded, load, nonneg, select, substitute
from ..loops.halves import is_exact_in
from ..loops.index import Index, Var, as_index, ceil_div
from ..loops.lines import Lines, by_pixel, by_row, store_lines
from ..loops.nodes import Attention, AttentionGradient, Contraction, Map, Node, Store
from ..loops.quantised import is_decoded
from .machine import Machine
from .packing import runs_along
from .words import in_words, pair

_LEAST_DEPTH = 8
_FEWEST_QUERIES = 16


def wants_pairs(node: Contraction, machine: Machine) -> bool:
    is_worth_it = volume(node.k).example >= _LEAST_DEPTH and not node.at_load and not is_decoded(node.rhs)
    return node.operand_dtype == "bf16" and is_worth_it and machine.has_bf16


def attends_in_pairs(node: Attention, machine: Machine) -> bool:
    """The weights of the values are then rounded to bf16, as eager rounds them for a bf16 result."""
    is_exact = all(is_exact_in(each, "bf16") for each in (node.queries, node.keys, node.values))
    is_rounded = all(is_exact_in(cast(s.value, s.buffer.dtype), "bf16") for s in node.result_stores)
    return (
        (node.operand_dtype == "bf16" or (is_exact and is_rounded))
        and not isinstance(node, AttentionGradient)
        and node.m.extent.example >= _FEWEST_QUERIES
        and node.dtype == "f32"
        and machine.has_bf16
    )


def store_as_bf16(node: Contraction, made: dict[Lines, Buffer]) -> list[Node]:
    """Rounds beforehand each operand that lies along the depth, which fusion can then do at its source."""
    copies: list[Node] = []

    def stored(operand: Expr, own: Var) -> Expr:
        is_stored = operand.op == "load" and operand.buffer.dtype == "bf16"
        if is_stored or operand.is_constant or not _lies_along(operand, node.k[-1]):
            return operand
        lines, indices = by_pixel(operand, node.k) or by_row(operand, [node.batch, own, *node.k])
        copies.extend(store_lines(lines, "bf16", made, node))
        return load(made[lines], indices)

    if node.k[-1].extent % 2 == 0:
        node.lhs, node.rhs = stored(node.lhs, node.m), stored(node.rhs, node.n)
    return copies


def _lies_along(operand: Expr, loop: Var) -> bool:
    return loop in operand.variables and runs_along(operand, loop)


def pair_up(node: Contraction) -> list[Node] | None:
    """Halves the depth, and returns what must run first. None if gathering the pairs would cost too much."""
    *outer, last = node.k
    half = Var(last.name, ceil_div(last.extent, 2))
    lhs, rhs = (in_pairs(operand, last, half) for operand in (node.lhs, node.rhs))
    ahead: list[Node] = []
    if in_words(lhs).op != "load" and (found := by_pixel(node.lhs, node.k)) is not None:
        (*pixel, channel), value = found[0]
        variables, words = (*pixel, half), in_pairs(value, channel, half)
        order = tuple(
            map(variables.index, order_loops(variables, [value.loads[0].address, words.loads[0].address]))
        )
        buffer = Buffer(extents_of(variables), "f32", order=order)
        ahead.append(Map(variables, [Store(buffer, indices_of(variables), words)], origins=node.origins[:1]))
        lhs = load(buffer, [*found[1][:-1], half.index])
    for operand, words in ((node.lhs, lhs), (node.rhs, rhs)):
        if in_words(words).op != "load" and _lies_along(operand, last) and not operand.is_constant:
            return None
    node.k, node.lhs, node.rhs = (*outer, half), lhs, rhs
    return ahead


def in_pairs(value: Expr, loop: Var, half: Var) -> Expr:
    first, second = (substitute(cast(value, "bf16"), {loop: 2 * half.index + n}) for n in (0, 1))
    is_whole = nonneg(loop.extent - 2 - 2 * half.index if loop.extent % 2 != 0 else as_index(0))
    return pair(first, guarded(is_whole, second, 0))


def half_of(word: Expr, which: Index) -> Expr:
    bits = bitcast(word, "u32")
    return bitcast(select(nonneg(which - 1), bits & 0xFFFF0000, apply("shl", bits, 16)), "f32")
