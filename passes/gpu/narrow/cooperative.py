"""Multiplies groups of bytes with Vulkan's cooperative matrices."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...._base.encodings import GROUP
from ...codegen.writer import Value
from ...loops.index import ZERO, Index
from ..cooperative.emitter import CooperativeEmitter, matrix_type
from ..cooperative.engine import CooperativeEngine
from ..device import Device
from ..emitter import GpuEmitter
from ..instructions import CooperativeInstruction
from ..shared import Shared
from .engines import PADDING, MatrixEngine, Stage
from .operands import WORDS, Operands


@dataclass(frozen=True)
class ByteCooperativeEngine(MatrixEngine):
    """Matrices are loaded only from memory, so the weights are decoded into each stage too."""

    instruction: CooperativeInstruction

    @property
    def _layout(self) -> CooperativeEngine:
        return CooperativeEngine(self.instruction, self.rows, self.columns, self.down, self.across)

    @property
    def team(self) -> int:
        return self.instruction.subgroup

    @property
    def block(self) -> tuple[int, int]:
        return self._layout.block

    @property
    def stage_words(self) -> int:
        return super().stage_words + self.columns * (self.groups * WORDS + PADDING)

    def objections(self, device: Device) -> Iterator[str]:
        if self.slices != 1:
            yield "subgroups cannot share out k, so slices must be 1"
        yield from super().objections(device)

    def own_rows(self, thread: Index) -> list[Index]:
        return self._layout.own_rows(thread)

    def own_columns(self, thread: Index) -> list[Index]:
        return self._layout.own_columns(thread)

    def zeros(self, g: GpuEmitter) -> list[Value]:
        assert isinstance(g, CooperativeEmitter)
        count = len(self.own_rows(ZERO)) * len(self.own_columns(ZERO))
        return [g.zero_matrix(self.instruction, "f32")] * count

    def spill(self, g: GpuEmitter, memory: Shared, position: Index, pitch: int, held: Value) -> None:
        self._layout.spill(g, memory, position, pitch, held)

    def fetch(self, g: GpuEmitter, operands: Operands, column: Index, group: Index) -> list[Value]:
        words = [
            operands.weights(column + n, group + k, word) for n, k, word in self.shares(g, operands.bits)
        ]
        return words + self.fetch_scales(g, operands, column, group)

    def _weights(self, stage: Stage) -> Stage:
        return Stage(stage.memory, stage.start + super().stage_words, self.columns, self.groups)

    def place(self, g: GpuEmitter, operands: Operands, stage: Stage, fetched: list[Value]) -> list[Value]:
        target, waiting = self._weights(stage), iter(fetched)
        for column, group, word in self.shares(g, operands.bits):
            for lane, words in enumerate(zip(*map(g.elements, operands.signed(next(waiting))), strict=True)):
                position = target.position(column + lane, group) + word * len(words)
                stage.memory.store(position, g.from_elements(words))
        self.place_scales(g, stage, waiting)
        return []

    def multiply(
        self, g: GpuEmitter, operands: Operands, stage: Stage, weights: list[Value], sums: list[Value]
    ) -> list[Value]:
        assert isinstance(g, CooperativeEmitter)
        instruction, right, memory = self.instruction, self._weights(stage), stage.memory
        rows, columns, depth = self.own_rows(g.thread), self.own_columns(g.thread), instruction.shape[2]
        a, b, floats = matrix_type(instruction, "A"), matrix_type(instruction, "B"), sums[0].dtype
        group, part = g.variable("group", self.groups), g.variable("part", GROUP // depth)

        def exact(row: Index) -> list[Value]:
            def add(totals: list[Value]) -> list[Value]:
                word = part.index * (depth // 4)
                left = g.load_matrix(a, memory, stage.position(row, group.index) + word, stage.pitch)
                places = [right.position(column, group.index) + word for column in columns]
                rights = [g.load_matrix(b, memory, at, right.pitch, row_major=False) for at in places]
                return [
                    g.multiply_matrices(instruction, left, *pair) for pair in zip(rights, totals, strict=True)
                ]

            return g.fold(part, [g.zero_matrix(instruction)] * len(columns), add)

        def add_group(sums: list[Value]) -> list[Value]:
            # With a pitch of zero, every line of a matrix is the same one.
            scaled = columns if operands.has_group_scales else []
            scales = [
                g.load_matrix(floats, memory, self.column_scale_position(stage, n, group.index), 0)
                for n in scaled
            ]
            results = []
            for row, before in zip(rows, self.by_row(sums), strict=True):
                factors = g.load_matrix(floats, memory, stage.scale_position(row, group.index), 0, False)
                for number, total in enumerate(exact(row)):
                    term = g.op(f"spirv.ConvertSToF {total} : {total.type} to {floats}", floats)
                    for each in (*scales[number : number + 1], factors):
                        term = g.combine_matrices("mul", term, each)
                    results.append(g.combine_matrices("add", before[number], term))
            return results

        return g.fold(group, sums, add_group)
