"""Chooses attention's register tiles, and how many queries and keys a unit holds at once."""

from collections.abc import Iterator
from dataclasses import replace

from ..codegen.planner import unless_among, unless_multiple
from ..loops import dtypes
from ..loops.index import Index
from ..loops.nodes import Attention, AttentionGradient
from ..schedule.visibility import visibility
from .machine import Machine
from .masking import hidden_keys
from .pairs import attends_in_pairs
from .planner import TilePlanner
from .plans import CpuAttentionPlan
from .tile import Tile, ranked_tiles

_MOST_QUERIES = 256
_MOST_KEYS = 512
_ENOUGH_UNITS = 8
_FEWEST_SKIPPED_KEYS = 64


def rounded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _even_block(extent: Index, most: int, multiple: int, fewest_blocks: int) -> int:
    most = max(most // multiple, 1) * multiple
    if extent.static is None:
        return most
    return rounded(-(-extent.static // max(-(-extent.static // most), fewest_blocks)), multiple)


class AttentionPlanner(TilePlanner[CpuAttentionPlan]):
    plan_type = CpuAttentionPlan

    def __init__(self, node: Attention, machine: Machine) -> None:
        self.is_paired = attends_in_pairs(node, machine)
        self._multiplied_as = "bf16" if self.is_paired else node.dtype
        super().__init__(machine, self._multiplied_as)
        self.node = node
        self.is_gradient = isinstance(node, AttentionGradient)
        self.hidden = None if self.is_gradient else hidden_keys(node)

    def tiles(self, plan: CpuAttentionPlan) -> tuple[Tile, Tile]:
        """Of the scores, and of the results."""
        scores = Tile(plan.tile_rows, plan.score_vectors, self.instructions[plan.instruction])
        return scores, replace(scores, vectors=plan.value_vectors)

    def proposals(self) -> Iterator[CpuAttentionPlan]:
        node = self.node
        scores, values = (
            ranked_tiles(self.machine, v.extent, self._multiplied_as, cuts=False) for v in (node.key, node.n)
        )
        # A gradient passes over hidden keys only in whole blocks.
        is_masked = self.is_gradient and visibility(node) is not None
        best = self._blocked(scores[0], values[0], most_keys=_MOST_KEYS // 4 if is_masked else _MOST_KEYS)
        yield best
        yield self._blocked(scores[0], values[0], most_keys=best.keys // 2)
        yield self._blocked(scores[0], values[0], most_queries=best.queries // 2)
        yield replace(best, skips_hidden_keys=not best.skips_hidden_keys)
        yield from (self._blocked(tile, values[0]) for tile in scores[1:])
        yield from (self._blocked(scores[0], tile) for tile in values[1:])

    def _blocked(
        self, scores: Tile, values: Tile, most_queries: int = _MOST_QUERIES, most_keys: int = _MOST_KEYS
    ) -> CpuAttentionPlan:
        node = self.node
        rows = scores.with_rows(min(scores.rows, values.rows)).fitted(node.m.extent).rows
        fitting = self.machine.scratch_bytes * 2 // 5 // self._bytes_per_token(values)
        fewest = -(-_ENOUGH_UNITS // node.batch.extent.example) if node.m.extent.example >= 96 else 1
        return CpuAttentionPlan(
            instruction=scores.instruction.name,
            tile_rows=rows,
            score_vectors=scores.vectors,
            value_vectors=values.vectors,
            queries=_even_block(node.m.extent, min(fitting, most_queries), rows, fewest),
            keys=_even_block(node.key.extent, min(fitting, most_keys), scores.width, 1),
            skips_hidden_keys=self.hidden is not None and node.key.extent.example > _FEWEST_SKIPPED_KEYS,
        )

    def _bytes_per_token(self, values: Tile) -> int:
        """Of a query and its sums, or of a key and its value."""
        node = self.node
        length = sum(dot.depth.extent.example for dot in node.dots) + rounded(
            node.n.extent.example, values.width
        )
        return length * dtypes.SIZES[node.dtype]

    def scratch_bytes(self, plan: CpuAttentionPlan) -> int:
        scores = len(self.node.dots) * plan.tile_rows * plan.keys * dtypes.SIZES[self.node.dtype]
        return (plan.queries + plan.keys) * self._bytes_per_token(self.tiles(plan)[1]) + scores

    def objections(self, plan: CpuAttentionPlan) -> Iterator[str]:
        yield from unless_among(plan, "instruction", self.instructions)
        if self.node.parts != 1:
            yield "only a kernel for few queries shares out the keys"
        scores, values = self.tiles(plan)
        yield from unless_multiple(plan, "queries", scores.rows)
        yield from unless_multiple(plan, "keys", scores.width)
        if plan.skips_hidden_keys and self.hidden is None:
            yield "no mask alone decides which keys are hidden"
        yield from self.unless_it_fits(plan, scores, values)
