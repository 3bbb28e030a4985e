"""Attention on cooperative matrices.

No thread knows which elements of a matrix it holds, so a subgroup passes its scores through shared memory to
threads that each take a part of one row. Its results stay in matrices, and fade by a matrix of factors.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.writer import Value
from ...loops.expr import cast, nonneg
from ..attention import Workgroup, generate_attention
from ..attention_plan import AttentionPlanner, AttentionTiling
from ..emitter import GpuEmitter
from ..instructions import CooperativeInstruction, GpuInstruction
from ..lanes import WIDTH
from ..online_softmax import Holding
from ..plans import GpuAttentionPlan
from ..tiles import Tile
from .emitter import CooperativeEmitter
from .engine import CooperativeEngine

# Columns that a thread takes side by side. Four rows of two such runs fill the banks.
_RUN = 16


class CooperativeAttentionPlanner(AttentionPlanner):
    engines = ("coop", "fma")

    def tiling(self, plan: GpuAttentionPlan) -> AttentionTiling:
        """The last two tiles are the factors of the rows, and the weights, in lines that also fit scores."""
        instruction = self._instructions[plan.instruction]
        if not isinstance(instruction, CooperativeInstruction):
            return super().tiling(plan)
        height = instruction.shape[0]
        scores = CooperativeEngine(
            instruction, plan.queries, plan.keys, plan.queries // plan.blocks // height, 1
        )
        sizes = [
            *[(plan.queries, plan.depth), (plan.keys, plan.depth)] * len(self.node.dots),
            (plan.columns, plan.keys),
        ]
        tiles = (
            *(scores.tile(*size, o.along_k) for size, o in zip(sizes, self._operands, strict=True)),
            Tile(1, plan.queries, "f32", along_k=True),
            Tile(plan.queries, plan.keys, instruction.operand, along_k=True, padding=plan.keys // 2 + WIDTH),
        )
        return AttentionTiling(
            scores, replace(scores, columns=plan.columns), instruction.subgroup // height, tiles
        )

    def _shaped(self, instruction: GpuInstruction, rows: int, keys: int, head: int) -> GpuAttentionPlan:
        if not isinstance(instruction, CooperativeInstruction):
            return super()._shaped(instruction, rows, keys, head)
        if instruction.is_emulated:
            keys, head = 16, min(head, 32)

        def pieces(size: int, unit: int) -> int:
            size = max(size, 1)
            return math.ceil(size / math.ceil(size / max(head, unit)) / unit) * unit

        _, width, depth = instruction.shape
        return GpuAttentionPlan(
            instruction=instruction.name,
            queries=max(rows, 32),
            keys=keys,
            depth=pieces(max(dot.depth.extent.example for dot in self.node.dots), depth),
            columns=pieces(self.node.n.extent.example, width),
        )


def generate_cooperative_attention(g: GpuEmitter, planner: AttentionPlanner, plan: GpuAttentionPlan) -> None:
    generate_attention(g, planner, plan, _Workgroup if isinstance(g, CooperativeEmitter) else Workgroup)


class _Workgroup(Workgroup):
    _g: CooperativeEmitter

    def _holding(self) -> Holding:
        engine, team, thread = self._tiling.scores, self._tiling.team, self._g.thread
        within = thread // team % engine.instruction.shape[0]
        run = min(_RUN, engine.columns // team)
        runs = [thread % team * run + first for first in range(0, engine.columns, run * team)]
        columns = [first + step for first in runs for step in range(0, run, WIDTH)]
        return Holding([first + within for first in engine.own_rows(thread)], columns, WIDTH, team)

    def _held(self, dots: list[Value]) -> list[Value]:
        g, engine, lines, holding = self._g, self._tiling.scores, self._weights, self._holding()
        for row, matrices in zip(engine.own_rows(g.thread), engine.by_row(dots), strict=True):
            for column, matrix in zip(engine.own_columns(g.thread), matrices, strict=True):
                g.store_matrix(matrix, lines.memory, lines.position(row, 0) + column, lines.tile.pitch)
        g.subgroup_barrier()
        places = [lines.position(row, 0) + column for row in holding.rows for column in holding.columns]
        vectors = [lines.memory.load(place, WIDTH, "f32") for place in places]
        g.subgroup_barrier()
        return vectors

    def _put_weights(self, weights: list[Value]) -> None:
        # Packing would cut a bf16 short. It leaves an f16 to the driver, which may too, but by far less.
        if self._weights.tile.dtype == "bf16":
            weights = [self._g.value(cast(self._g.wrap(vector), "bf16")) for vector in weights]
        super()._put_weights(weights)

    def _scaled(self, sums: Sequence[Value], factors: Sequence[Value] | None) -> list[Value]:
        if factors is None:
            return list(sums)
        g, engine, holding, line = self._g, self._tiling.results, self._holding(), self._tiles[-2]
        g.subgroup_barrier()
        with g.where(nonneg(-(g.thread % holding.team))):
            for row, factor in zip(holding.rows, factors, strict=True):
                line.memory.store(line.position(0, row), factor)
        g.subgroup_barrier()
        scaled = []
        for row, matrices in zip(engine.own_rows(g.thread), engine.by_row(sums), strict=True):
            # With a pitch of zero, every column is the same one.
            spread = g.load_matrix(sums[0].dtype, line.memory, line.position(0, row), 0, row_major=False)
            scaled += [g.combine_matrices("mul", matrix, spread) for matrix in matrices]
        return scaled
