"""The cost model of a CPU product: the blocks that keep its operands in the caches and its threads busy."""

from dataclasses import replace
from typing import Literal

from ..loops import dtypes
from ..loops.domain import volume
from ..loops.index import Index, ceil_div
from .machine import Machine
from .packed import Packed, packed_dtype
from .packing import runs_along
from .plans import CpuProductPlan
from .tile import Tile

MOST_ROWS = 256
_ROWS_OF_MANY = 72
_FEWEST_PACKED_ROWS = 24
_BLOCK_COLUMNS = 64
_PACKED_DEPTH = 256
# If the right operand stays in the level-1 cache, results are best stored a few whole rows at a time.
_SMALL_OPERAND_BYTES, _ROWS_OF_SMALL = 24 << 10, 12
# Each channel of a channels-first image is a stream of its own, and needs several cache lines at a time.
_ROWS_OF_PLANES = 240
_ENOUGH_UNITS, _FINE_UNITS = 16, 48


class Blocking:
    """For one register tile."""

    def __init__(self, node: Packed, machine: Machine, tile: Tile) -> None:
        self._node, self._machine, self._tile = node, machine, tile
        self._element = dtypes.SIZES[node.dtype]
        columns = ceil_div(node.n.extent, tile.width).example * tile.width
        # Of one batch of the right operand, once it is in panels.
        self._rhs_bytes = columns * volume(node.k).example * dtypes.SIZES[packed_dtype(node, machine)]

    def can_reach_lhs(self) -> bool:
        """Whether a unit can read its rows where they are, or copy them quickly."""
        node = self._node
        if node.can_read_lhs_in_place:
            return True
        # A tile takes a cache line for each step of a copy by columns, so that must stay in level 1.
        is_quick = not node.has_lhs_by_columns or volume(node.k).example <= _PACKED_DEPTH
        fewest = self._most_rows() if node.copies_rhs else _FEWEST_PACKED_ROWS
        return is_quick and self._rows_that_fit() >= min(node.m.extent.example, fewest)

    def plan(self, row_scale: float = 1, depth_scale: float = 1) -> CpuProductPlan:
        """The scales stretch the model's limits on a block."""
        node, tile = self._node, self._tile
        most_rows = int(self._most_rows() * row_scale)
        lhs_copy: Literal["rows", "columns"] | None = None
        if not node.can_read_lhs_in_place:
            lhs_copy = "columns" if node.has_lhs_by_columns else "rows"
            most_rows = min(most_rows, self._rows_that_fit())
        rows, columns = self._blocks(most_rows)
        plan = CpuProductPlan(
            instruction=tile.instruction.name,
            tile_rows=tile.rows,
            tile_vectors=tile.vectors,
            block_rows=rows,
            block_columns=columns,
            lhs_copy=lhs_copy,
        )
        plan = self._with_depth(plan, int(self._most_depth(plan) * depth_scale))
        return plan if node.copies_rhs and plan.block_depth else self._refined(plan)

    def _rows_that_fit(self) -> int:
        """In a unit's copy of the left operand."""
        row_bytes = (volume(self._node.k).static or 2**30) * self._element + 64
        return self._machine.scratch_bytes // 2 // row_bytes - self._tile.rows

    def _most_rows(self) -> int:
        node, machine = self._node, self._machine
        if not node.copies_rhs and node.rhs.buffer.nbytes.example <= _SMALL_OPERAND_BYTES:
            target = node.stores[0].target
            is_planar = runs_along(target, node.m) and not runs_along(target, node.n)
            return _ROWS_OF_PLANES if is_planar or node.has_lhs_by_columns else _ROWS_OF_SMALL
        # Each block of rows fetches the whole right operand again, which costs more the further away that is.
        of_many = _ROWS_OF_MANY * (2 if self._rhs_bytes > 8 * machine.cache_bytes else 1)
        most = MOST_ROWS if node.m.extent.example <= MOST_ROWS or node.copies_rhs else of_many
        return min(
            most, machine.scratch_bytes // 4 // (max(_BLOCK_COLUMNS, self._tile.width) * self._element)
        )

    def _blocks(self, most_rows: int) -> tuple[int, int]:
        """The largest blocks that still leave enough units to share evenly."""
        node, tile, batches = self._node, self._tile, self._node.batch.extent.example
        tiles, panels = (ceil_div(v.extent, size) for v, size in ((node.m, tile.rows), (node.n, tile.width)))
        most_tiles = max(-(-most_rows // tile.rows), 1)

        def blocks(count: Index, each: int) -> int:
            return -(-max(count.example, 1) // each)

        def is_even(row_tiles: int, row_panels: int) -> bool:
            units = batches * blocks(tiles, row_tiles) * blocks(panels, row_panels)
            return units >= 2 * _ENOUGH_UNITS or (units >= _ENOUGH_UNITS // 2 and units % 4 == 0)

        widening = (
            1 if node.copies_rhs or most_rows > _ROWS_OF_MANY else 2 if most_rows > _ROWS_OF_SMALL else 4
        )
        most_columns = _BLOCK_COLUMNS * widening
        widths = range(max(most_columns // tile.width, 1), 0, -1)
        dividing = [
            width for width in widths if (panels.static or 0) % width == 0 or panels.example > 8 * width
        ]
        heights = [most_tiles]
        if tiles.static is not None:
            fewest = blocks(tiles, most_tiles)
            heights = [blocks(tiles, count) for count in range(fewest, fewest + 8)]
        splittable = [h for h in heights if h == heights[0] or (h >= 4 and not node.copies_rhs)]
        choices = [(height, width) for height in splittable for width in dividing]
        height, width = next((choice for choice in choices if is_even(*choice)), (heights[0], 1))
        return height * tile.rows, width * tile.width

    def _refined(self, plan: CpuProductPlan) -> CpuProductPlan:
        """Cuts blocks to fewer rows, which threads share more evenly, if the right operand stays cached."""
        node, rows = self._node, plan.block_rows
        columns = ceil_div(node.n.extent, plan.block_columns).example
        fits = self._machine.cache_bytes // 2
        by_columns = (
            plan.lhs_copy is None
            and (node.copies_rhs or node.m.extent.example <= min(node.n.extent.example, MOST_ROWS))
            and self._rhs_bytes // columns <= fits
        )
        if node.starts is not None:  # A group with more rows than most should still read its matrix once.
            return replace(plan, by_columns=by_columns)
        if by_columns or (self._rhs_bytes <= fits and (columns == 1 or not node.copies_rhs)):
            tiles = ceil_div(node.m.extent, plan.tile_rows).example
            blocks = -(-_FINE_UNITS // (node.batch.extent.example * columns))
            height = max(-(-tiles // blocks), 2)
            rows = min(rows, height * plan.tile_rows)
        return replace(plan, block_rows=rows, by_columns=by_columns)

    def _most_depth(self, plan: CpuProductPlan) -> int:
        node, machine, element = self._node, self._machine, self._element
        if not node.copies_rhs:
            whole = machine.cache_bytes // 4 // (self._tile.width * element)
            if node.m.extent.example <= MOST_ROWS or (volume(node.k).static or whole + 1) <= whole:
                return whole
            # Many rows stream through the cache beside the panels, so shallow blocks of those stay best.
            return whole // 4
        # A copy of the whole depth serves several units.
        room = machine.scratch_bytes * (1 if plan.lhs_copy else 3) // 5 // (plan.block_columns * element)
        return room if (volume(node.k).static or room + 1) <= room else min(_PACKED_DEPTH, room)

    def _with_depth(self, plan: CpuProductPlan, most: int) -> CpuProductPlan:
        inside = 1
        for position, loop in reversed(list(enumerate(self._node.k))):
            length = loop.extent.static
            if length is None or inside * length > most:
                count = max(most // inside, 1)
                even = -(-(length or count) // -(-(length or count) // count))
                depth = min(-(-even // 16) * 16, count) if inside == 1 else even
                return replace(plan, blocked_loop=position, block_depth=depth)
            inside *= length
        return plan
