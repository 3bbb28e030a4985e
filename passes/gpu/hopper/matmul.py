"""Products on wgmma. A workgroup stays for many tiles, and its producer runs ahead of their epilogues."""

from collections.abc import Sequence
from typing import Any

from ...codegen.writer import Value
from ...loops.buffer import Buffer
from ...loops.expr import nonneg
from ...loops.index import Index, Var, ceil_div, total
from .. import matmul as older
from ..cuda import CudaEmitter
from ..emitter import GpuEmitter
from ..tile_order import tile_at
from .epilogue import BYTES_PER_WARP, Epilogue
from .matmul_plan import CONSUMERS, STAGING_BYTES, THREADS, HopperProductPlanner, WarpgroupTiling
from .mbarriers import Barriers, Ring
from .plans import WgmmaProductPlan
from .tiles import Arena, PlacedTile, laid_out
from .tma import memory_for_maps, write_maps
from .warps import own_warp, specialise
from .wgmma import ROWS, await_products, start_product


def generate_matmul(g: GpuEmitter, planner: HopperProductPlanner, plan: Any) -> None:
    generate_matmuls(g, [planner], [plan])


def generate_matmuls(g: GpuEmitter, planners: Sequence[HopperProductPlanner], plans: Sequence[Any]) -> None:
    """Products that share a launch."""
    if not isinstance(plans[0], WgmmaProductPlan):
        older.generate_matmuls(g, [planner.older for planner in planners], plans)
        return
    assert isinstance(g, CudaEmitter)
    tilings = [planner.wgmma.tiling(plan) for planner, plan in zip(planners, plans, strict=True)]
    arena = Arena(g, max(tiling.tile_bytes for tiling in tilings))
    counts = [tiling.plan.workgroups * len(tiling.sources) for tiling in tilings]
    maps = memory_for_maps(total(counts))
    for number, tiling in enumerate(tilings):
        arena.clear()
        for size in (tiling.node.m.extent, tiling.node.n.extent, tiling.tiles * tiling.operands.depth.count):
            g.require_narrow(size)
        with g.workgroups(tiling.workgroups, THREADS) as workgroup:
            _Workgroup(g, tiling, arena, workgroup).run(maps, sum(counts[:number]))


class _Workgroup:
    """Takes every so many of the tiles. Its `ordinal` for one counts those before it."""

    def __init__(self, g: CudaEmitter, tiling: WarpgroupTiling, arena: Arena, number: Index) -> None:
        self.g, self.tiling, self.plan, self.arena, self.number = g, tiling, tiling.plan, arena, number
        self.steps, self.warps = tiling.operands.depth.count, 4 * CONSUMERS // self.plan.teams
        self.most = ceil_div(tiling.tiles, self.plan.workgroups)
        self.count = g.let("count", ceil_div(tiling.tiles - number, self.plan.workgroups), self.most + 1)
        self.ring = Ring(g, arena, self.plan.stages, tiling.stage_bytes, self.warps)
        self.staging = arena.take(STAGING_BYTES)
        # Teams take turns at the tensor cores. That also keeps each within a lap of the ring.
        self.turns = Barriers(g, arena, self.plan.teams, self.warps) if self.plan.teams > 1 else None

    def run(self, maps: Buffer, first_map: int) -> None:
        g, sources, warp = self.g, self.tiling.sources, own_warp(self.g)
        self.maps = write_maps(g, self.arena, warp, sources, maps, self.number * len(sources) + first_map)
        g.barrier()
        specialise(g, warp, self._produce, self._consume)

    def _corner(self, ordinal: Index) -> dict[Var, Index]:
        g, tiling, plan = self.g, self.tiling, self.plan
        number = g.let("tile", self.number + ordinal * plan.workgroups, tiling.tiles)
        batch, row, column = tile_at(g, number, tiling.counts, (plan.rows, plan.columns))
        rows, columns = tiling.operands.rows, tiling.operands.columns
        return {tiling.node.batch: batch, **rows.corner(g, row), **columns.corner(g, column)}

    def _turn(self, ordinal: Index, step: Index) -> Index:
        return self.g.let("turn", ordinal * self.steps + step, self.most * self.steps)

    def _placed(self, turn: Index) -> list[PlacedTile]:
        tiles = tuple(source.tile for source in self.tiling.operands.sources)
        return list(laid_out(tiles, self.ring.address(turn)))

    def _produce(self) -> None:
        g, operands, maps = self.g, self.tiling.operands, self.maps[:2]
        for each in maps:
            each.acquire()
        ordinal = g.variable("ordinal", self.most)

        def fetch_tile(_: list[Value]) -> list[Value]:
            corner = self._corner(ordinal.index)

            def fetch(step: Index) -> None:
                turn, here = self._turn(ordinal.index, step), corner | operands.depth.corner(g, step)
                mbarrier = self.ring.acquire(turn, sum(source.nbytes for source in operands.sources))
                for each, target in zip(maps, self._placed(turn), strict=True):
                    each.load(target, here, mbarrier)

            g.each(self.steps, fetch)
            return []

        g.fold(ordinal, [], fetch_tile, stop=self.count)

    def _consume(self, warp: Index) -> None:
        g, tiling, teams = self.g, self.tiling, self.plan.teams
        team, own_rows = warp // self.warps, self.plan.rows * 4 // self.warps
        first_row = warp % self.warps // 4 * own_rows
        memory, target = self.staging + warp * BYTES_PER_WARP, self.maps[2] if tiling.target else None
        epilogue = Epilogue(g, tiling.node, tiling.operands.rows, tiling.operands.columns, memory, target)
        lap = g.variable("lap", ceil_div(self.most, teams))

        def compute_tile(_: list[Value]) -> list[Value]:
            ordinal = g.let("ordinal", lap.index * teams + team, self.most)
            sums = self._sums(ordinal, [first_row + row for row in range(0, own_rows, ROWS)])
            epilogue.run(sums, self._corner(ordinal), first_row + warp % 4 * 16)
            return []

        g.fold(lap, [], compute_tile, stop=ceil_div(self.count - team, teams))
        epilogue.finish()

    def _sums(self, ordinal: Index, first_rows: Sequence[Index]) -> list[Value]:
        g, step, teams = self.g, self.g.variable("step", self.steps), self.plan.teams

        def release_before(step: Index) -> None:
            with g.where(nonneg(step - 1)):
                self.ring.release(self._turn(ordinal, step - 1))

        def advance(sums: list[Value]) -> list[Value]:
            turn = self._turn(ordinal, step.index)
            self.ring.wait(turn)
            lhs, rhs = self._placed(turn)
            sums = start_product(g, lhs, rhs, sums, first_rows)
            await_products(g, 1)
            release_before(step.index)
            return sums

        if self.turns:
            self.turns.wait(ordinal % teams, (ordinal - 1) // teams)
        sums = g.fold(step, [g.constant(0, "f32")] * (len(first_rows) * self.plan.columns // 2), advance)
        if self.turns:
            self.turns.arrive_as_warp((ordinal + 1) % teams)
        sums = await_products(g, 0, sums)
        release_before(self.steps)
        return sums
