"""Lists the register tiles and blocks of a product of whole numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...._base.encodings import GROUP, PANEL
from ...._base.errors import UsageError
from ...codegen.planner import unless_among, unless_multiple
from ...loops.domain import volume
from ...loops.index import ZERO, ceil_div
from ...loops.nodes import Plan, Store
from ...loops.quantised import QuantisedProduct, groups_of, is_byte, step_of, word_at
from ..arrangement import accesses, operations
from ..machine import Machine
from ..planner import TilePlanner
from ..tile import Tile
from .engines import engine_of
from .nodes import FEW_ROWS, Tiled
from .rounding import check_blocks

_MOST_ROWS, _ENOUGH_UNITS = 128, 32
_MOST_SUMS_IN_A_BLOCK = 4096
_WIDEST_TILE = 4
_FEWEST_DYNAMIC_TILES, _LOWEST_DYNAMIC_TILE = 4, 4
# An epilogue of more instructions than this would be too long to repeat for each register.
_SHORT_EPILOGUE = 14


@dataclass(frozen=True, kw_only=True)
class CpuQuantisedPlan(Plan):
    """A unit of work is `block_rows` by `block_columns` results, summed a register tile at a time."""

    instruction: str
    tile_rows: int
    tile_vectors: int
    block_rows: int
    block_columns: int
    by_columns: bool = False  # Whether consecutive units share their columns, and not their rows.
    stores_from_registers: bool = False  # Otherwise the epilogue runs over a block in scratch memory.


class QuantisedPlanner(TilePlanner[CpuQuantisedPlan]):
    plan_type = CpuQuantisedPlan

    def __init__(self, node: Tiled, machine: Machine) -> None:
        super().__init__(machine, "i8")
        self.node = node
        self.groups = volume(node.k[:-1]).example * groups_of(node.k[-1]).example
        _check(node)
        if node.has_headroom and (not machine.needs_headroom or is_byte(node.lhs)):
            raise UsageError("has_headroom is for activations that are rounded for pmaddubsw")
        if node.has_binary_scales and not takes_binary_scales(node, machine):
            raise UsageError(
                "has_binary_scales is for 8-bit weights with a scale for each column, on Zen 4 or 5"
            )

    def tile(self, plan: CpuQuantisedPlan) -> Tile:
        return Tile(plan.tile_rows, plan.tile_vectors, self.instructions[plan.instruction])

    def _tiles(self) -> Iterator[Tile]:
        node = self.node
        instruction = next(
            each for each in self.instructions.values() if each.shape[0] <= (node.m.extent.static or 2)
        )
        # Each half of a byte then has its own sums.
        engine = engine_of(instruction, node.bits, node.has_headroom)
        planes = 2 if engine == "nibbles" and node.bits == 8 else 1
        if engine == "vnni" and instruction.lanes == PANEL and 0 < (node.m.extent.static or 0) <= FEW_ROWS:
            # The product waits for memory, which is quickest read as one stream.
            yield Tile(node.m.extent.example, 1, instruction)
        for rows, vectors in instruction.tiles:
            tile = Tile(rows, max(vectors // planes, 1), instruction)
            # With binary scales the adders are busy too, and a lower tile loses more than a short last one.
            if not node.has_binary_scales or node.m.extent.example <= 2 * rows:
                tile = tile.fitted(node.m.extent)
            if node.m.extent.static is None and (count := node.m.extent.example) <= 2 * rows:
                # Tiles of a dynamic number of rows are always whole.
                tile = tile.with_rows(
                    max(-(-count // -(-max(count, 1) // rows)), min(rows, _LOWEST_DYNAMIC_TILE))
                )
            while 2 * planes * tile.rows * tile.vectors <= rows * vectors and tile.vectors < _WIDEST_TILE:
                tile = replace(tile, vectors=2 * tile.vectors)
            while tile.vectors > 1 and tile.width // 2 >= node.n.extent.example:
                tile = replace(tile, vectors=tile.vectors // 2)
            yield tile

    def proposals(self) -> Iterator[CpuQuantisedPlan]:
        first, *others = self._tiles()
        best = self._blocked(first, _MOST_ROWS)
        yield best
        yield replace(best, by_columns=not best.by_columns)
        yield replace(best, stores_from_registers=not best.stores_from_registers)
        yield from (self._blocked(first, rows) for rows in (_MOST_ROWS // 2, _MOST_ROWS * 2))
        yield from (self._blocked(tile, _MOST_ROWS) for tile in others)

    def _blocked(self, tile: Tile, most_rows: int) -> CpuQuantisedPlan:
        node, cache = self.node, self.machine.cache_bytes
        batches, words = max(node.batch.extent.example, 1), node.word.buffer
        weight_bytes, row_bytes = words.nbytes.example // words.shape[0].example, self.groups * node.block * 4
        # A thread that keeps all the weights in its cache takes whole rows, and reads no other thread's.
        by_columns = node.reads_blocks and weight_bytes > max(
            cache // 4, node.m.extent.example * row_bytes // 2
        )
        if len(node.k) == 1 or not node.reads_blocks:
            most_rows = min(most_rows, cache // 3 // row_bytes)
        tiles, most_tiles = (
            max(ceil_div(node.m.extent, tile.rows).example, 1),
            max(-(-most_rows // tile.rows), 1),
        )
        row_blocks = -(-tiles // most_tiles)
        if not by_columns and weight_bytes <= cache // 2:
            row_blocks = max(row_blocks, min(tiles // 2, _ENOUGH_UNITS // batches))
        height = -(-tiles // row_blocks)
        if node.m.extent.static is None:
            height = min(most_tiles, max(height, _FEWEST_DYNAMIC_TILES))
        step = math.lcm(tile.width, GROUP if node.writes_blocks else 1)
        steps = ceil_div(node.n.extent, step).example
        fitting, sharing = (
            _MOST_SUMS_IN_A_BLOCK // (height * tile.rows * step),
            batches * row_blocks * steps // _ENOUGH_UNITS,
        )
        column_blocks = -(-steps // max(min(fitting, sharing), 1))
        return CpuQuantisedPlan(
            instruction=tile.instruction.name,
            tile_rows=tile.rows,
            tile_vectors=tile.vectors,
            block_rows=height * tile.rows,
            block_columns=-(-steps // column_blocks) * step,
            by_columns=by_columns,
            stores_from_registers=operations(node.stores) <= _SHORT_EPILOGUE and self._can_store_from(tile),
        )

    def _can_store_from(self, tile: Tile) -> bool:
        node = self.node
        blocks = node.stores[-1].target if node.writes_blocks else None
        strides = (each.address.stride(node.n) for each in accesses(node.stores) if each is not blocks)
        return all(stride in (0, 1) for stride in strides) and node.n.extent % tile.lanes == 0

    def scratch_bytes(self, plan: CpuQuantisedPlan) -> int:
        return (
            4
            * plan.block_rows
            * (plan.block_columns + (0 if self.node.reads_blocks else self.groups * self.node.block))
        )

    def objections(self, plan: CpuQuantisedPlan) -> Iterator[str]:
        yield from unless_among(plan, "instruction", self.instructions)
        tile = self.tile(plan)
        yield from unless_multiple(plan, "block_rows", tile.rows)
        yield from unless_multiple(plan, "block_columns", tile.width)
        yield from unless_multiple(plan, "block_columns", GROUP if self.node.writes_blocks else 1)
        if plan.stores_from_registers and not self._can_store_from(tile):
            yield "stores_from_registers needs whole vectors and contiguous stores"
        yield from self.unless_it_fits(plan, tile)


def takes_binary_scales(node: QuantisedProduct, machine: Machine) -> bool:
    """They spare a multiplication for each group, unless its weights need one anyway."""
    return machine.adds_beside_products and node.bits == 8 and not node.has_group_scales


def _check(node: Tiled) -> None:
    """What the kernel takes for granted, and text that was written by hand may not hold."""
    if node.bits not in (4, 8) or node.dtype != "f32" or volume([node.n, *node.k]).static is None:
        raise UsageError(
            "a product of whole numbers has 4 or 8 bits, f32 results, and fixed columns and depth"
        )
    word = node.word
    depth = volume(node.k[:-1]) * groups_of(node.k[-1]) * node.bits
    is_stored = word.op == "load" and word.buffer.shape[1:] == (ceil_div(node.n.extent, PANEL), depth, PANEL)
    batch = node.batch.index if node.batch in word.variables else ZERO
    if not is_stored or word is not word_at(word.buffer, batch, node.n.index, step_of(node.k), node.bits):
        raise UsageError(f"word must load from panels of {PANEL} columns, as narrow-weights writes it")
    if node.reads_blocks:
        if node.lhs.op != "load":
            raise UsageError("with reads_blocks, lhs must be a load")
        check_blocks(Store(node.lhs.buffer, node.lhs.indices, node.lhs), node.k[-1], [node.block])
    test = node.is_inside
    if test is not None and (test.dtype != "bool" or test.variables & {node.n, *node.k[1:]}):
        raise UsageError("is_inside must be a test of the row and the first tap")
    if node.writes_blocks:
        check_blocks(node.stores[-1], node.n)
