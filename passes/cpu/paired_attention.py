"""Attention whose two products use the bf16 instructions."""

from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.expr import Expr
from ..loops.index import ZERO, Index, Var, ceil_div
from ..loops.nodes import Dot, Store
from .attention import AttentionKernel
from .attention_plan import AttentionPlanner
from .elementwise import emit_map
from .emitter import CpuEmitter
from .intrinsics import as_vector_of
from .packing import runs_along
from .pairs import half_of, in_pairs
from .plans import CpuAttentionPlan
from .words import word_reader


def emit_paired_attention(e: CpuEmitter, planner: AttentionPlanner, plan: CpuAttentionPlan) -> None:
    _PairedKernel(e, planner, plan).emit()


class _PairedKernel(AttentionKernel):
    """Its copies, and the weights of the values, are words that each hold two bf16 neighbours."""

    def _as_multiplied(self, dot: Dot) -> Dot:
        half = Var(dot.depth.name, ceil_div(dot.depth.extent, 2))
        operands = [in_pairs(each, dot.depth, half) for each in (dot.queries, dot.keys)]
        return Dot(dot.slot, half, *map(word_reader(operands), operands))

    def _steps(self, key: Var) -> Var:
        return self._e.variable("pair", ceil_div(key.extent, 2))

    def _pack_keys(self, copy: Buffer, depth: Var, key: Var, keys: Expr) -> None:
        if not runs_along(keys, key):
            # Words are made along the depth, and only then transposed.
            rows = self._e.scratch(self._keys * depth.extent.example, "f32")
            stored = Store(rows, (key.index * depth.extent + depth.index,), keys)
            emit_map(self._e, [key, depth], [stored])
            keys = stored.target
        super()._pack_keys(copy, depth, key, keys)

    def _pack_values(self, key: Var, values: Expr) -> None:
        step = self._steps(key)
        super()._pack_values(step, in_pairs(values, key, step))

    def _numbers_in(self, copied: Expr) -> list[Expr]:
        return [half_of(copied, ZERO + which) for which in (0, 1)]

    def _put_weights(self, row: Var, position: Index, value: Value) -> None:
        """Over scores that have been read. An odd key's partner is zero."""
        e, lanes = self._e, self._e.lanes
        assert lanes is not None
        if lanes.mask is not None:
            value = e.select(lanes.mask, value, e.constant(0, "f32", lanes.width))
        words = as_vector_of(e, e.as_bf16(value), "f32")
        with e.vector(lanes.width // 2) as lane:
            e.store(self._scores, row.index * self._pitch + (position - lanes.lane.index) // 2 + lane, words)
