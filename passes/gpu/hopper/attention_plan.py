"""Lists the tiles that attention can have on wgmma."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...codegen.limits import bound_by
from ...codegen.planner import Planner, unless_among
from ...loops.index import Index, ceil_div, minimum, nonnegative
from ...loops.nodes import Attention, Plan
from ...schedule.inline import cost
from ...step import Decline
from ..attention_plan import AttentionPlanner, attention_operands
from ..device import Device
from ..instructions import GpuInstruction
from ..key_range import has_rising_work
from ..planner import unless_it_fits
from .epilogue import BYTES_PER_WARP, target_of
from .matmul_plan import MOST_BUFFERS
from .sides import Side
from .tiles import ARENA_OVERHEAD, SwizzledTile
from .tma import TileSource, source_of
from .warps import WARPGROUP
from .wgmma import DEPTH, ROWS

_LONGEST_HEAD = 256
_KEYS = (128, 64, 32)
# By the number of consumers, the registers that a thread has for scores, weights and sums.
_MOST_HELD = {2: 176, 3: 128}
# A score or a weight with more operations than this needs registers of its own.
_LIGHT = 12


@dataclass(frozen=True, kw_only=True)
class WgmmaAttentionPlan(Plan):
    """At most `workgroups` share out the blocks of `queries`, and pass over them with tiles of `keys`.

    If `paired`, one takes a block from each end of the queries, which evens out a causal mask's work.
    """

    instruction: str
    queries: int
    keys: int
    stages: int
    workgroups: int
    paired: bool = False


@dataclass(frozen=True)
class WarpgroupAttention:
    """A plan, as it lays out one node."""

    node: Attention
    plan: WgmmaAttentionPlan
    operands: list[TileSource]  # As `attention_operands` lists them.

    @property
    def queries(self) -> list[TileSource]:
        return self.operands[:-1:2]

    @property
    def keys(self) -> list[TileSource]:
        return self.operands[1::2]

    @property
    def values(self) -> list[TileSource]:
        return self.operands[-1:]

    @property
    def consumers(self) -> int:
        return self.plan.queries // ROWS

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.consumers)

    @property
    def sides(self) -> tuple[Side, Side]:
        node = self.node
        return Side.along_last([node.m], self.plan.queries), Side.along_last([node.n], _padded(node.n.extent))

    @property
    def of_results(self) -> Attention:
        return replace(self.node, stores=self.node.result_stores)

    @property
    def sources(self) -> list[TileSource]:
        """The last may be where the results go."""
        return [*self.operands, *filter(None, [target_of(self.of_results, *self.sides)])]

    @property
    def blocks(self) -> Index:
        return ceil_div(self.node.m.extent, self.plan.queries)

    @property
    def units(self) -> Index:
        """Of each batch: blocks, or pairs of them."""
        return ceil_div(self.blocks, 1 + self.plan.paired)

    @property
    def workgroups(self) -> Index:
        return minimum(self.node.batch.extent * self.units, self.plan.workgroups)

    @property
    def staging_bytes(self) -> int:
        return 4 * self.consumers * BYTES_PER_WARP

    @property
    def tile_bytes(self) -> int:
        streamed = self.plan.stages * bytes_of([*self.keys, *self.values])
        return bytes_of(self.queries) + streamed + self.staging_bytes


def bytes_of(sources: list[TileSource]) -> int:
    return sum(source.tile.nbytes for source in sources)


def _padded(head: Index) -> int:
    return math.ceil(head.example / DEPTH) * DEPTH


class HopperAttentionPlanner(Planner[Any]):
    """The plans on wgmma, and all those that an older device has."""

    plan_type = Plan

    def __init__(self, older: AttentionPlanner, device: Device, instruction: GpuInstruction) -> None:
        self.older, self._node, self._device, self._instruction = older, older.node, device, instruction

    def _sources(self, queries: int, keys: int) -> list[TileSource | Decline]:
        node = self._node
        shapes = [(rows, _padded(dot.depth.extent)) for dot in node.dots for rows in (queries, keys)]
        pairs = zip(attention_operands(node), [*shapes, (_padded(node.n.extent), keys)], strict=True)
        return [
            source_of(o, SwizzledTile(*shape, self._instruction.operand, o.along_k)) for o, shape in pairs
        ]

    def tiling(self, plan: WgmmaAttentionPlan) -> WarpgroupAttention:
        sources = [each for each in self._sources(plan.queries, plan.keys) if isinstance(each, TileSource)]
        return WarpgroupAttention(self._node, plan, sources)

    def proposals(self) -> Iterator[Plan]:
        # Half a tile of rows, or a single tile of keys, leaves nothing to overlap.
        is_small = self._node.m.extent.example <= ROWS or self._node.key.extent.example <= ROWS
        older, newer = self.older.proposals(), self._on_wgmma()
        for plans in (older, newer) if is_small else (newer, older):
            yield from plans

    def _on_wgmma(self) -> Iterator[WgmmaAttentionPlan]:
        node, processors = self._node, self._device.processors
        is_light = cost(node.score, node.weight) <= _LIGHT
        is_light &= not any(
            {node.m, node.key} <= e.variables for e in (*node.score.loads, *node.weight.loads)
        )
        for stages, consumers in ((2, 2), (2, 3), (4, 2)):
            blocks = math.ceil(node.m.extent.example / (ROWS * consumers))
            paired = has_rising_work(node) and node.batch.extent.example * blocks > processors
            for keys in _KEYS:
                held = _padded(node.n.extent) / 2 + keys / 2 * (len(node.dots) + (not is_light)) + keys / 4
                if held <= _MOST_HELD[consumers]:
                    yield WgmmaAttentionPlan(
                        instruction=self._instruction.name,
                        queries=ROWS * consumers,
                        keys=keys,
                        stages=stages,
                        workgroups=processors,
                        paired=paired,
                    )

    def objections(self, plan: Plan) -> Iterator[str]:
        if not isinstance(plan, WgmmaAttentionPlan):
            yield from filter(None, [self.older.objection_to(plan)])
            return
        node = self._node
        yield from unless_among(plan, "instruction", [self._instruction.name])
        yield from unless_among(plan, "queries", [ROWS * consumers for consumers in _MOST_HELD])
        yield from unless_among(plan, "keys", _KEYS)
        yield from unless_among(plan, "stages", (2, 4))
        if node.parts > 1 or not node.result_stores or not nonnegative(node.key.extent - 1):
            yield "every block must have some keys of its own, and results to store"
        if any(
            not 0 < (loop.extent.static or 0) <= _LONGEST_HEAD
            for loop in (node.n, *(d.depth for d in node.dots))
        ):
            yield f"a head's size must be fixed, and at most {_LONGEST_HEAD}"
        if len(bound_by(node)) > MOST_BUFFERS:
            yield "it binds too many buffers to leave room for tensor maps"
        for source in self._sources(plan.queries, plan.keys):
            if isinstance(source, Decline):
                yield f"TMA cannot copy an operand: {source.reason}"
        tiling = self.tiling(plan)
        yield from unless_it_fits(self._device, tiling.threads, tiling.tile_bytes + ARENA_OVERHEAD)


def planner_for(node: Attention, device: Device) -> Planner[Any]:
    older = AttentionPlanner(node, device)
    instruction = device.warpgroup_instruction(older.multiplied_as)
    return older if instruction is None else HopperAttentionPlanner(older, device, instruction)
