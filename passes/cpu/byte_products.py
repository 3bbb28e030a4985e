"""Exact products of 8-bit matrices, by the instructions that multiply the parts of a word and add them up."""

from dataclasses import dataclass

from ..._base.errors import UsageError
from ..codegen.arithmetic import operation
from ..codegen.writer import Value
from ..loops.domain import volume
from ..loops.expr import Expr, Rewriter
from ..loops.index import Var, as_index, ceil_div
from ..loops.nodes import Node, Store
from .emitter import CpuEmitter
from .instructions import CpuInstruction
from .intrinsics import as_vector_of, call
from .machine import Machine
from .quantised.engines import WORD_PAIRS

_TILES_OF_A_UNIT = 8


@dataclass(eq=False)
class WordProduct(Node):
    """Stores the sum over `k` of the products of the parts of `lhs` and `rhs`, whose words are i32.

    Four parts are bytes, unsigned in `lhs`; two are i16. `row` and `column` make a register tile.
    The store's value is ignored.
    """

    tile: Var
    row: Var
    panel: Var
    column: Var
    k: Var
    parts: int
    lhs: Expr
    rhs: Expr
    store: Store

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.tile, self.row, self.panel, self.column, self.k

    @property
    def flops(self) -> int:
        return 2 * self.parts * volume(self.loops).example


def word_instruction(machine: Machine) -> CpuInstruction | None:
    """x86's: each that has one for bytes has pmaddwd at the same width."""
    return next((each for each in machine.instructions_for("i8") if each.engine in ("vnni", "nibbles")), None)


def parts_of(instruction: CpuInstruction) -> int:
    return 4 if instruction.engine == "vnni" else 2


def emit_word_product(e: CpuEmitter, node: WordProduct) -> None:
    instruction = word_instruction(e.machine)
    if instruction is None or node.parts not in (2, parts_of(instruction)):
        raise UsageError(f"this CPU has no instruction for words of {node.parts} parts")
    lanes = instruction.lanes
    if not node.row.extent.static or not node.column.extent.static or node.column.extent % lanes != 0:
        raise UsageError(f"a tile of words has a fixed size, and whole vectors of {lanes}")
    rows, starts = range(node.row.extent.example), range(0, node.column.extent.example, lanes)

    def multiply_add(total: Value, left: Value, right: Value) -> Value:
        if node.parts == 4:
            return call(
                e,
                instruction.intrinsic,
                "i32",
                lanes,
                total,
                *(as_vector_of(e, v, "i8") for v in (left, right)),
            )
        pairs = call(e, WORD_PAIRS[lanes], "i32", lanes, *(as_vector_of(e, v, "i16") for v in (left, right)))
        return operation(e, "add", total, pairs)

    block = e.variable("block", ceil_div(node.tile.extent, _TILES_OF_A_UNIT))
    with e.shared_run([node.panel, block], volume(node.loops) // lanes):
        tile = e.variable("tile", e.block(block.index, _TILES_OF_A_UNIT, node.tile.extent))
        with e.nest([tile]), e.vector(lanes) as lane:
            number = block.index * _TILES_OF_A_UNIT + tile.index
            places = [
                Rewriter({node.tile: number, node.row: as_index(row), node.column: start + lane})
                for row in rows
                for start in starts
            ]

            def step(sums: list[Value]) -> list[Value]:
                return [
                    multiply_add(total, *(e.broadcast(e.value(at(x)), lanes) for x in (node.lhs, node.rhs)))
                    for total, at in zip(sums, places, strict=True)
                ]

            sums = e.fold(node.k, [e.constant(0, "i32", lanes)] * len(places), step)
            for total, at in zip(sums, places, strict=True):
                e.store(node.store.buffer, at.index(node.store.address), total)
