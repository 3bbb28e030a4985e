"""Lists the register tiles and blocks that a product can have, now that its operands are packed."""

from collections.abc import Iterator
from dataclasses import replace

from ..._base.errors import UsageError
from ..codegen.planner import unless_among, unless_multiple
from ..loops import dtypes
from ..loops.domain import volume
from .arrangement import accesses, operations
from .blocking import Blocking
from .machine import Machine
from .packed import Packed
from .planner import TilePlanner
from .plans import CpuProductPlan
from .row_groups import one_group
from .tile import Tile, ranked_tiles

# An epilogue of more instructions than this would be too long to repeat for each register.
_SHORT_EPILOGUE = 10


class ProductPlanner(TilePlanner[CpuProductPlan]):
    plan_type = CpuProductPlan

    def __init__(self, node: Packed, machine: Machine) -> None:
        super().__init__(machine, node.multiplied_as)
        self.whole, self.node = node, one_group(node.in_words())
        if not self.instructions:
            raise UsageError(f"this processor cannot multiply {node.multiplied_as}")
        if node.panel_width and (node.rhs.op != "load" or node.rhs.buffer.shape[-1:] != (node.panel_width,)):
            raise UsageError(f"rhs must load from panels of {node.panel_width} columns, as panel_width says")

    def tile(self, plan: CpuProductPlan) -> Tile:
        return Tile(plan.tile_rows, plan.tile_vectors, self.instructions[plan.instruction])

    def proposals(self) -> Iterator[CpuProductPlan]:
        node = self.node
        tiles = [
            tile.fitted(node.m.extent)
            for tile in ranked_tiles(self.machine, node.n.extent, node.multiplied_as)
        ]
        first, *others = [tile for tile in tiles if node.panel_width in (0, tile.width)] or tiles
        best = self._blocked(first)
        yield best
        yield from (self._blocked(first, row_scale=scale) for scale in (0.5, 2))
        yield from (self._blocked(first, depth_scale=scale) for scale in (0.5, 2))
        yield replace(best, by_columns=not best.by_columns)
        yield replace(best, stores_from_registers=not best.stores_from_registers)
        yield replace(best, lhs_copy="columns" if best.lhs_copy == "rows" else "rows")
        yield from map(self._blocked, [*others, first.with_rows(max(first.rows - 1, 1))])

    def _blocked(self, tile: Tile, row_scale: float = 1, depth_scale: float = 1) -> CpuProductPlan:
        plan = Blocking(self.node, self.machine, tile).plan(row_scale, depth_scale)
        is_short = operations(self.node.stores) <= _SHORT_EPILOGUE
        return replace(plan, stores_from_registers=is_short and self._can_store_from_registers(plan))

    def _can_store_from_registers(self, plan: CpuProductPlan) -> bool:
        node = self.node
        return (
            not plan.block_depth
            and (node.n.extent % self.tile(plan).width).static is not None
            and all(access.address.stride(node.n) in (0, 1) for access in accesses(node.stores))
        )

    def scratch_bytes(self, plan: CpuProductPlan) -> int:
        node = self.node
        depth = volume(node.k).example
        block_depth = plan.block_depth * volume(node.k[plan.blocked_loop + 1 :]).example or depth
        elements = plan.block_rows * plan.block_columns
        elements += plan.block_rows * depth if plan.lhs_copy else 0
        elements += plan.block_columns * block_depth if node.copies_rhs else 0
        return elements * dtypes.SIZES[node.dtype]

    def objections(self, plan: CpuProductPlan) -> Iterator[str]:
        node = self.node
        yield from unless_among(plan, "instruction", self.instructions)
        tile = self.tile(plan)
        if node.panel_width not in (0, tile.width):
            yield f"the tile is {tile.width} columns wide, and the packed panels {node.panel_width}"
        yield from unless_multiple(plan, "block_rows", tile.rows)
        yield from unless_multiple(plan, "block_columns", tile.width)
        yield from unless_among(plan, "blocked_loop", range(len(node.k) if plan.block_depth else 1))
        if volume(node.k[plan.blocked_loop + 1 :] if plan.block_depth else node.k).static is None:
            yield "the depth of a block must be known when compiling"
        copies = ["rows", "columns"] if volume(node.k).static else []
        yield from unless_among(plan, "lhs_copy", [None, *copies] if node.can_read_lhs_in_place else copies)
        if plan.stores_from_registers and not self._can_store_from_registers(plan):
            yield "stores_from_registers needs the whole depth, tiles of known widths and contiguous stores"
        yield from self.unless_it_fits(plan, tile)
