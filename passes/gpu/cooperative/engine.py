"""Multiplies tiles in shared memory with cooperative matrices."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...codegen.writer import Value
from ...loops.index import ZERO, Index, IndexLike
from ..device import Device
from ..emitter import GpuEmitter
from ..engines import Engine
from ..instructions import CooperativeInstruction, GpuInstruction
from ..lanes import WIDTH
from ..shared import Shared
from ..tiles import Placed, Tile
from .emitter import CooperativeEmitter, Use, matrix_type

# Matrices down and across a tile, subgroups down and across it, its depth in matrices, and its speed.
_SHAPES = (
    ((8, 8), (2, 4), 2, 1.0),
    ((8, 4), (2, 2), 2, 0.85),
    ((4, 4), (2, 2), 2, 0.6),
    ((2, 2), (2, 2), 4, 0.3),
    ((1, 4), (1, 4), 2, 0.25),
)
_EMULATED_SHAPES = (((8, 8), (4, 4), 2, 1.0), ((4, 4), (2, 2), 2, 0.8), *_SHAPES[-2:])


def cooperative_shapes(
    instruction: GpuInstruction,
) -> Iterator[tuple[tuple[int, int, int, int, int], int, float]]:
    assert isinstance(instruction, CooperativeInstruction)
    m, n, k = instruction.shape
    for (rows, columns), subgroups, depth, speed in _EMULATED_SHAPES if instruction.is_emulated else _SHAPES:
        yield (rows * m, columns * n, *subgroups, 1), depth * k // instruction.packing, speed


@dataclass(frozen=True)
class CooperativeEngine(Engine):
    """Each sum is a whole matrix, which is known by its first row and column and is read only by spilling."""

    instruction: CooperativeInstruction

    @property
    def threads(self) -> int:
        return self.instruction.subgroup * self.down * self.across

    @property
    def width(self) -> int:
        return WIDTH

    @property
    def word(self) -> str:
        return "i32"

    @property
    def block(self) -> tuple[int, int]:
        m, n, _ = self.instruction.shape
        return m * self.down, n * self.across

    @property
    def depth_unit(self) -> int:
        return self.instruction.shape[2]

    def objections(self, device: Device) -> Iterator[str]:
        if self.slices != 1:
            yield "subgroups cannot share out k, so slices must be 1"
        yield from super().objections(device)

    def own_rows(self, thread: Index) -> list[Index]:
        first = thread // (self.instruction.subgroup * self.across) * self.instruction.shape[0]
        return [first + block for block in range(0, self.rows, self.block[0])]

    def own_columns(self, thread: Index) -> list[Index]:
        first = thread // self.instruction.subgroup % self.across * self.instruction.shape[1]
        return [first + block for block in range(0, self.columns, self.block[1])]

    def zeros(self, g: GpuEmitter) -> list[Value]:
        assert isinstance(g, CooperativeEmitter)
        return [g.zero_matrix(self.instruction)] * (len(self.own_rows(ZERO)) * len(self.own_columns(ZERO)))

    def spill(self, g: GpuEmitter, memory: Shared, position: Index, pitch: int, held: Value) -> None:
        assert isinstance(g, CooperativeEmitter)
        g.store_matrix(held, memory, position, pitch)

    def tile(self, rows: int, depth: int, along_k: bool) -> Tile:
        return Tile(rows, depth, self.instruction.operand, along_k)

    def load(self, g: CooperativeEmitter, use: Use, source: Placed, row: Index, k: IndexLike) -> Value:
        kind, row_major = matrix_type(self.instruction, use), source.tile.along_k == (use == "A")
        return g.load_matrix(kind, source.memory, source.position(row, k), source.tile.pitch, row_major)

    def multiply(self, g: GpuEmitter, lhs: Placed, rhs: Placed, sums: list[Value]) -> list[Value]:
        assert isinstance(g, CooperativeEmitter)
        count = rhs.tile.depth // self.depth_unit

        def add(k: IndexLike, sums: list[Value]) -> list[Value]:
            left = [self.load(g, "A", lhs, row, k) for row in self.own_rows(g.thread)]
            right = [self.load(g, "B", rhs, column, k) for column in self.own_columns(g.thread)]
            pairs = [(a, b) for a in left for b in right]
            return [
                g.multiply_matrices(self.instruction, *pair, c) for pair, c in zip(pairs, sums, strict=True)
            ]

        if count * self.sums_per_thread > g.device.unrolled_fmas or self.instruction.is_emulated:
            step = g.variable("k", count)
            return g.fold(step, sums, lambda sums: add(step.index * self.depth_unit, sums))
        for number in range(count):
            sums = add(number * self.depth_unit, sums)
        return sums
