"""Lists the tiles that a product can have on wgmma, by how long an H100 would take over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ...codegen.limits import LIMITS, bound_by
from ...codegen.planner import unless_among, unless_multiple
from ...loops.index import Index, minimum
from ...loops.nodes import Contraction, Plan
from ...step import Decline
from ..device import Device
from ..instructions import GpuInstruction
from ..matmul_plan import ProductPlanner
from ..planner import MemberPlanner, unless_it_fits
from ..precision import multiplied_as
from .epilogue import BYTES_PER_WARP, target_of
from .operands import BoxedOperands, ProductOperands
from .plans import WgmmaProductPlan
from .tiles import ARENA_OVERHEAD
from .tma import TileSource
from .warps import WARPGROUP
from .wgmma import ROWS

CONSUMERS = 2
THREADS = WARPGROUP * (1 + CONSUMERS)
STAGING_BYTES = 4 * CONSUMERS * BYTES_PER_WARP
# The maps take a binding, and so may a guard's status and a table of sizes.
MOST_BUFFERS = LIMITS["cuda"].bindings - 3
_MOST_SUMS = 128
_MOST_STAGES = 12
_DEPTHS = (64, 32, 16)
# Rows, columns and teams.
_SHAPES = (
    *((128, 256, 1), (256, 128, 1), (128, 192, 1), (128, 128, 1), (256, 64, 1), (128, 96, 1), (128, 64, 1)),
    *((128, 128, 2), (128, 96, 2), (128, 64, 2), (128, 32, 2), (64, 128, 2), (64, 64, 2), (64, 32, 2)),
)
# What a processor does in a clock.
_FMAS, _SHARED_BYTES, _L2_BYTES = 2048, 128, 56
_RESULTS_BY_TMA, _RESULTS_BY_THREADS = 32, 10
# The clocks that a stage takes at least, and that an epilogue does.
_STAGE_CLOCKS, _EPILOGUE_CLOCKS = 96, 400


@dataclass(frozen=True)
class WarpgroupTiling:
    """A plan, as it lays out one product."""

    node: Contraction
    plan: WgmmaProductPlan
    operands: BoxedOperands
    target: TileSource | None

    @property
    def counts(self) -> tuple[Index, Index, Index]:
        return self.node.batch.extent, self.operands.rows.count, self.operands.columns.count

    @property
    def tiles(self) -> Index:
        batches, down, across = self.counts
        return batches * down * across

    @property
    def workgroups(self) -> Index:
        return minimum(self.tiles, self.plan.workgroups)

    @property
    def sources(self) -> list[TileSource]:
        return [*self.operands.sources, *filter(None, [self.target])]

    @property
    def stage_bytes(self) -> int:
        return sum(source.tile.nbytes for source in self.operands.sources)

    @property
    def tile_bytes(self) -> int:
        return self.plan.stages * self.stage_bytes + STAGING_BYTES

    @property
    def clocks(self) -> float:
        plan, copied = self.plan, sum(source.nbytes for source in self.operands.sources)
        read = plan.rows // ROWS * (ROWS + plan.columns) * plan.depth * 2
        fmas = plan.rows * plan.columns * plan.depth
        stage = max(fmas / _FMAS, read / _SHARED_BYTES, copied / _L2_BYTES, _STAGE_CLOCKS)
        summing = self.operands.depth.count.example * stage
        rate = (_RESULTS_BY_TMA if self.target else _RESULTS_BY_THREADS) / plan.teams
        storing = plan.rows * plan.columns / rate + _EPILOGUE_CLOCKS
        # While one team stores, the other sums.
        later = max(summing, (summing + storing) / plan.teams)
        return summing + storing + later * (math.ceil(self.tiles.example / plan.workgroups) - 1)


def warpgroup_instruction(node: Contraction, device: Device) -> GpuInstruction | None:
    return device.warpgroup_instruction(multiplied_as([node.lhs, node.rhs], device, tf32=False))


class WgmmaPlanner(MemberPlanner[WgmmaProductPlan]):
    plan_type = WgmmaProductPlan

    def __init__(self, node: Contraction, device: Device, instruction: GpuInstruction) -> None:
        self.node, self.device, self.instruction = node, device, instruction
        self._boxed = cache(ProductOperands(node, instruction.operand).boxed)

    @property
    def obstacle(self) -> str | None:
        """Why no plan works."""
        if self.node.starts is not None:
            return "its rows are in groups whose sizes come from data"
        if len(bound_by(self.node)) > MOST_BUFFERS:
            return "it binds too many buffers to leave room for tensor maps"
        boxed = self._boxed(ROWS, ROWS, _DEPTHS[-1])
        return boxed.reason if isinstance(boxed, Decline) else None

    def tiling(self, plan: WgmmaProductPlan) -> WarpgroupTiling:
        boxed = self._boxed(plan.rows, plan.columns, plan.depth)
        assert not isinstance(boxed, Decline)
        return WarpgroupTiling(self.node, plan, boxed, target_of(self.node, boxed.rows, boxed.columns))

    def threads(self, plan: WgmmaProductPlan) -> int:
        return THREADS

    def in_group(self, members: int) -> list[tuple[float, WgmmaProductPlan]]:
        room, ranked = self.device.shared_bytes - ARENA_OVERHEAD - STAGING_BYTES, []
        for rows, columns, teams in () if self.obstacle else _SHAPES:
            timed = []
            for depth in _DEPTHS:
                if isinstance(self._boxed(rows, columns, depth), Decline):
                    continue
                plan = WgmmaProductPlan(
                    instruction=self.instruction.name,
                    rows=rows,
                    columns=columns,
                    depth=depth,
                    stages=2,
                    teams=teams,
                    workgroups=max(self.device.processors // members, 1),
                )
                tiling = self.tiling(plan)
                stages = min(room // tiling.stage_bytes, _MOST_STAGES)
                timed.append((tiling.clocks, replace(plan, stages=stages)))
                # A shallower tile only pays where this one multiplies zeros.
                if tiling.operands.depth.digits[-1].extent.example % depth == 0:
                    break
            ranked += sorted(timed, key=lambda pair: pair[0])[:1]
        return sorted(ranked, key=lambda pair: pair[0])

    def proposals(self) -> Iterator[WgmmaProductPlan]:
        yield from (plan for _, plan in self.in_group(1))

    def objections(self, plan: WgmmaProductPlan) -> Iterator[str]:
        yield from unless_among(plan, "instruction", [self.instruction.name])
        yield from unless_among(plan, "teams", (1, CONSUMERS))
        yield from unless_among(plan, "depth", _DEPTHS)
        yield from unless_among(plan, "stages", range(2, _MOST_STAGES + 1))
        yield from unless_multiple(plan, "rows", ROWS * CONSUMERS // plan.teams)
        yield from unless_multiple(plan, "columns", 16)
        if plan.rows * plan.columns * plan.teams > _MOST_SUMS * WARPGROUP * CONSUMERS:
            yield f"a thread can hold at most {_MOST_SUMS} sums"
        yield from filter(None, [self.obstacle])
        if isinstance(boxed := self._boxed(plan.rows, plan.columns, plan.depth), Decline):
            yield boxed.reason
        yield from unless_it_fits(self.device, THREADS, self.tiling(plan).tile_bytes + ARENA_OVERHEAD)


class HopperProductPlanner(MemberPlanner[Any]):
    """The plans on wgmma, and then all those that an older device has."""

    plan_type = Plan

    def __init__(self, wgmma: WgmmaPlanner, older: ProductPlanner) -> None:
        self.wgmma, self.older = wgmma, older

    def _for(self, plan: Plan | None) -> MemberPlanner[Any]:
        return self.wgmma if isinstance(plan, WgmmaProductPlan) else self.older

    def proposals(self) -> Iterator[Plan]:
        yield from self.wgmma.proposals()
        yield from self.older.proposals()

    def objections(self, plan: Plan) -> Iterator[str]:
        yield from filter(None, [self._for(plan).objection_to(plan)])

    def threads(self, plan: Plan) -> int:
        return self._for(plan).threads(plan)

    def in_group(self, members: int) -> list[tuple[float, Any]]:
        newer = self.wgmma.in_group(members)
        # The two models count in different units, and wgmma comes first.
        worst = max((cost for cost, _ in newer), default=0)
        return [*newer, *((worst + cost, plan) for cost, plan in self.older.in_group(members))]

    def can_join(self, plan: Plan, first: Plan) -> bool:
        return type(plan) is type(first) and self._for(plan).can_join(plan, first)


def takes_wgmma(node: Contraction, device: Device) -> bool:
    instruction = warpgroup_instruction(node, device)
    return instruction is not None and WgmmaPlanner(node, device, instruction).obstacle is None
