"""A sum in i32 of the products of two 8-bit matrices -> operands packed into words, and a WordProduct. Exact.

Both are padded with zeros to whole tiles. An instruction that takes unsigned bytes on the left gets them
128 larger, and the sums of the right operand's columns make up for that.
"""

from collections.abc import Sequence
from functools import reduce

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of
from ...loops.expr import Expr, apply, const, guarded, load, nonneg, substitute
from ...loops.index import Index, Var, ceil_div
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Map, Node, Reduce, Store
from ...loops.program import Program
from ...schedule.phases import hoist_if_constant
from ...step import Decline
from ..backend import CpuBackend
from ..byte_products import WordProduct, parts_of, word_instruction
from ..machine import Machine

_LEAST_SIDE = 4


def multiply_bytes(program: Program, backend: CpuBackend, log: Log) -> None:
    replace_nodes(program, log, lambda node: _in_words(node, backend.machine))


def _source_dtype(value: Expr) -> str:
    return value.args[0].dtype if value.op == "cast" and value.dtype == "i32" else value.dtype


def _in_words(node: Node, machine: Machine) -> Replacement | Decline | None:
    if (
        not isinstance(node, Reduce)
        or node.reduction != "add"
        or node.store.value.op != "mul"
        or node.at_load
    ):
        return None
    lhs, rhs = node.store.value.args
    if not {_source_dtype(lhs), _source_dtype(rhs)} <= {"i8", "u8"} or node.store.buffer.dtype != "i32":
        return None
    if (len(node.variables), len(node.reduced)) != (2, 1):
        return None
    (m, n), (k,) = node.variables, node.reduced
    if n in lhs.variables or m in rhs.variables:
        return None
    if (instruction := word_instruction(machine)) is None or min(
        v.extent.example for v in node.loops
    ) < _LEAST_SIDE:
        return Decline("it is too thin for a register tile, or the processor has no instruction for it")
    parts = parts_of(instruction) if _source_dtype(rhs) == "i8" else 2
    offset = 128 if parts == 4 and _source_dtype(lhs) == "i8" else 0
    height, vectors = machine.instructions_for("f32")[0].tiles[0]
    # Without VNNI a product takes a register until it is added.
    row, column = Var("row", height - (parts == 2)), Var("column", vectors * instruction.lanes)
    tile, panel = Var("tile", ceil_div(m.extent, row.extent)), Var("panel", ceil_div(n.extent, column.extent))
    word = Var("word", ceil_div(k.extent, parts))

    def packed(value: Expr, loop: Var, place: Index, loops: Sequence[Var]) -> Map:
        bits, terms = 32 // parts, []
        for part in range(parts):
            step = word.index * parts + part
            inside = nonneg(loop.extent - 1 - place) & nonneg(k.extent - 1 - step)
            number = guarded(inside, substitute(value, {loop: place, k: step}), 0)
            terms.append(apply("shl", number & 2**bits - 1, bits * part))
        return Map(tuple(loops), [_filling(loops, reduce(Expr.__or__, terms))], origins=node.origins)

    left = packed(lhs + offset, m, tile.index * row.extent + row.index, (tile, row, word))
    right = packed(rhs, n, panel.index * column.extent + column.index, (panel, word, column))
    sums = _filling((tile, row, panel, column), const(0, "i32"))
    product = WordProduct(
        *(tile, row, panel, column, word, parts, left.stores[0].target, right.stores[0].target, sums),
        origins=node.origins,
    )
    ahead: list[Node] = [left, right]
    total = load(
        sums.buffer,
        [m.index // row.extent, m.index % row.extent, n.index // column.extent, n.index % column.extent],
    )
    if offset:
        ahead.append(excess := Reduce((n,), (k,), "add", _filling((n,), rhs), origins=node.origins))
        total -= excess.store.target * offset
    for each in ahead:
        hoist_if_constant(each)
    result = Map(node.variables, [Store(node.store.buffer, node.store.indices, total)], origins=node.origins)
    return Replacement("words", [*ahead, product, result])


def _filling(loops: Sequence[Var], value: Expr) -> Store:
    return Store(Buffer(extents_of(loops), "i32", order=tuple(range(len(loops)))), indices_of(loops), value)


PASS = LoopPass("multiply-bytes", multiply_bytes, optional=True)
