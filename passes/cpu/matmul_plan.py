"""Decides how a product is blocked, and which operands are packed at load, ahead of it or inside it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

from ..loops import dtypes
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, split_loops, step_size, volume
from ..loops.expr import Expr, guarded, load, nonneg, positions, substitute
from ..loops.index import ZERO, Index, Var, ceil_div, flatten, minimum
from ..loops.nodes import Contraction, Map, Node, Store
from ..schedule.phases import hoist_if_constant
from .machine import Machine
from .packing import runs_along
from .tile import Tile, choose_tile

_MOST_ROWS = 256
_ROWS_OF_MANY = 72
_FEWEST_PACKED_ROWS = 24
_BLOCK_COLUMNS = 64
_PACKED_DEPTH = 256
# If the right operand stays in the level-1 cache, results are best stored a few whole rows at a time.
_SMALL_OPERAND_BYTES, _ROWS_OF_SMALL = 24 << 10, 12
_ENOUGH_UNITS, _FINE_UNITS = 16, 48
# A longer step between the elements of a row wastes most of each cache line.
_LONGEST_STEP = 64


@dataclass(eq=False)
class Blocked(Contraction):
    """A product whose operands are ready. A unit of work is `block_rows` by `block_columns` results.

    The loops of `k` before `blocked_loop` and blocks of `block_depth` of that one are summed in turn.
    """

    tile: Tile = field(init=False)
    block_rows: int = 0
    block_columns: int = 0
    blocked_loop: int = 0
    block_depth: int = 0  # Zero if the depth is not blocked.
    # "rows" and "columns" say how the unit lays out its own copy.
    lhs_copy: Literal["rows", "columns"] | None = None
    copies_rhs: bool = False
    by_columns: bool = False  # Whether consecutive units share their columns, and not their rows.


def plan_product(source: Contraction, machine: Machine) -> list[Node]:
    """The nodes that pack operands ahead of the product, then the product."""
    node = Blocked(**{item.name: getattr(source, item.name) for item in fields(source)})
    _split_depth(node)
    node.tile = choose_tile(machine, node.n.extent, node.dtype).fitted(node.m.extent)
    element = dtypes.SIZES[node.dtype]
    rows, depth = node.m.extent.example, volume(node.k)
    ahead: list[Node] = []

    packing = _pack_rhs(node, machine)
    # A copy inside the product is repeated for each block of rows, but needs no memory of its own.
    is_bulky = packing.writes[0].nbytes.example > 16 * machine.cache_bytes
    node.copies_rhs = not packing.at_load and rows <= _MOST_ROWS * (4 if is_bulky else 1)
    if not node.copies_rhs:
        ahead.append(packing)
        panel, column = node.n.index // node.tile.width, node.n.index % node.tile.width
        batch = node.batch.index if node.batch in node.rhs.variables else ZERO
        node.rhs = load(packing.writes[0], [batch, panel, *indices_of(node.k), column])

    # Each block of rows fetches the whole right operand again, which costs more the further away that is.
    is_distant = _bytes_per_batch(packing.writes[0]) > 8 * machine.cache_bytes
    rows_of_many = _ROWS_OF_MANY * (2 if is_distant else 1)
    most_rows = _MOST_ROWS if rows <= _MOST_ROWS or node.copies_rhs else rows_of_many
    most_rows = min(most_rows, machine.scratch_bytes // 4 // (max(_BLOCK_COLUMNS, node.tile.width) * element))
    if not node.copies_rhs and packing.writes[0].nbytes.example <= _SMALL_OPERAND_BYTES:
        most_rows = _ROWS_OF_SMALL
    if not _is_readable_in_place(node):
        by_columns = runs_along(node.lhs, node.m) and not runs_along(node.lhs, node.k[-1])
        fitting = machine.scratch_bytes // 2 // ((depth.static or 2**30) * element + 64) - node.tile.rows
        # A tile takes a cache line for each step of a copy by columns, so that must stay in level 1.
        is_quick = not by_columns or depth.example <= _PACKED_DEPTH
        if is_quick and fitting >= min(rows, most_rows if node.copies_rhs else _FEWEST_PACKED_ROWS):
            node.lhs_copy, most_rows = "columns" if by_columns else "rows", min(most_rows, fitting)
        else:
            ahead.append(_pack_lhs(node, by_columns))
    _choose_blocks(node, most_rows)
    _block_depth(node, _most_depth(node, machine))
    if not (node.copies_rhs and node.block_depth):
        _refine_blocks(node, packing.writes[0], machine)
    return [*ahead, node]


def _split_depth(node: Contraction) -> None:
    loops, split = split_loops(node.k, positions([node.lhs, node.rhs]))
    node.lhs, node.rhs = substitute(node.lhs, split), substitute(node.rhs, split)
    node.k = tuple(loops) or (Var("k", 1),)


def row_and_step(address: Index, depth: Sequence[Var]) -> tuple[Index, Index]:
    """`address` as the part that stays fixed over the depth, and the rest."""
    step = Index({m: c for m, c in address.terms.items() if any(a.variables & {*depth} for a in m)})
    return address - step, step


def _is_readable_in_place(node: Contraction) -> bool:
    lhs = node.lhs
    if lhs.op != "load" or lhs.buffer.dtype != node.dtype or lhs.address.lookups:
        return False
    step = row_and_step(lhs.address, node.k)[1]
    if node.m in step.variables or step.stride(node.k[-1]) is None:
        return False
    return step_size(step, node.k[-1]) <= _LONGEST_STEP or node.k[-1].extent.example <= 8


def _filling(node: Node, variables: Sequence[Var], dtype: str, value: Expr) -> Map:
    buffer = Buffer(extents_of(variables), dtype, order=tuple(range(len(variables))))
    filling = Map(tuple(variables), [Store(buffer, indices_of(variables), value)], origins=node.origins[:1])
    hoist_if_constant(filling)
    return filling


def _panels(value: Expr, axis: Var, width: int) -> tuple[Var, Var, Expr]:
    """`value` over (panel, column). Past the end it is anything that can be read."""
    panel, column = Var("panel", ceil_div(axis.extent, width)), Var("column", width)
    position = panel.index * width + column.index
    if axis.extent % width == 0:
        return panel, column, substitute(value, {axis: position})
    if runs_along(value, axis):
        return (
            panel,
            column,
            guarded(nonneg(axis.extent - 1 - position), substitute(value, {axis: position}), 0),
        )
    return panel, column, substitute(value, {axis: minimum(position, axis.extent - 1)})


def _own_batch(node: Contraction, operand: Expr) -> Var:
    return node.batch if node.batch in operand.variables else Var("b", 1)


def _pack_rhs(node: Blocked, machine: Machine) -> Map:
    panel, column, value = _panels(node.rhs, node.n, node.tile.width)
    dtype = node.dtype
    if node.rhs.op == "load" and node.rhs.buffer.is_constant and dtype == "f32":
        # Widening costs nothing beside the multiplications, and the weights stay half the size.
        stored = node.rhs.buffer.dtype
        dtype = stored if stored == "bf16" or (stored == "f16" and machine.has_f16) else dtype
    return _filling(node, [_own_batch(node, node.rhs), panel, *node.k, column], dtype, value)


def _bytes_per_batch(packed: Buffer) -> int:
    return packed.nbytes.example // packed.shape[0].example


def _pack_lhs(node: Blocked, by_columns: bool) -> Map:
    batch = _own_batch(node, node.lhs)
    if by_columns:
        height = 4 * node.tile.rows
        panel, column, value = _panels(node.lhs, node.m, height)
        packing = _filling(node, [batch, panel, *node.k, column], node.dtype, value)
        indices = [batch.index, node.m.index // height, *indices_of(node.k), node.m.index % height]
    else:
        packing = _filling(node, [batch, node.m, *node.k], node.dtype, node.lhs)
        indices = [batch.index, node.m.index, *indices_of(node.k)]
    node.lhs = load(packing.writes[0], indices)
    return packing


def _choose_blocks(node: Blocked, most_rows: int) -> None:
    """The largest blocks that still leave enough units to share evenly."""
    tile, batches = node.tile, node.batch.extent.example
    tiles, panels = (ceil_div(v.extent, size) for v, size in ((node.m, tile.rows), (node.n, tile.width)))
    most_tiles = max(-(-most_rows // tile.rows), 1)

    def blocks(count: Index, each: int) -> int:
        return -(-max(count.example, 1) // each)

    def is_even(row_tiles: int, row_panels: int) -> bool:
        units = batches * blocks(tiles, row_tiles) * blocks(panels, row_panels)
        return units >= 2 * _ENOUGH_UNITS or (units >= _ENOUGH_UNITS // 2 and units % 4 == 0)

    widening = 1 if node.copies_rhs or most_rows > _ROWS_OF_MANY else 2 if most_rows > _ROWS_OF_SMALL else 4
    most_columns = _BLOCK_COLUMNS * widening
    widths = range(max(most_columns // tile.width, 1), 0, -1)
    dividing = [width for width in widths if (panels.static or 0) % width == 0 or panels.example > 8 * width]
    heights = [most_tiles]
    if tiles.static is not None:
        fewest = blocks(tiles, most_tiles)
        heights = [blocks(tiles, count) for count in range(fewest, fewest + 8)]
    splittable = [h for h in heights if h == heights[0] or (h >= 4 and not node.copies_rhs)]
    choices = [(height, width) for height in splittable for width in dividing]
    height, width = next((choice for choice in choices if is_even(*choice)), (heights[0], 1))
    node.block_rows, node.block_columns = height * tile.rows, width * tile.width


def _refine_blocks(node: Blocked, packed: Buffer, machine: Machine) -> None:
    """Cuts blocks to fewer rows, which threads share more evenly, if the right operand stays cached."""
    columns = ceil_div(node.n.extent, node.block_columns).example
    row_bytes = _bytes_per_batch(packed)
    fits = machine.cache_bytes // 2
    node.by_columns = (
        node.lhs_copy is None
        and (node.copies_rhs or node.m.extent.example <= min(node.n.extent.example, _MOST_ROWS))
        and row_bytes // columns <= fits
    )
    if node.by_columns or (row_bytes <= fits and (columns == 1 or not node.copies_rhs)):
        tiles = ceil_div(node.m.extent, node.tile.rows).example
        blocks = -(-_FINE_UNITS // (node.batch.extent.example * columns))
        height = max(-(-tiles // blocks), 2)
        node.block_rows = min(node.block_rows, height * node.tile.rows)


def _most_depth(node: Blocked, machine: Machine) -> int:
    element = dtypes.SIZES[node.dtype]
    if not node.copies_rhs:
        whole = machine.cache_bytes // 4 // (node.tile.width * element)
        if node.m.extent.example <= _MOST_ROWS or (volume(node.k).static or whole + 1) <= whole:
            return whole
        # Many rows stream through the cache beside the panels, so shallow blocks of those stay in it best.
        return whole // 4
    # A copy of the whole depth serves several units.
    room = machine.scratch_bytes * (1 if node.lhs_copy else 3) // 5 // (node.block_columns * element)
    return room if (volume(node.k).static or room + 1) <= room else min(_PACKED_DEPTH, room)


def _block_depth(node: Blocked, most: int) -> None:
    if (volume(node.k).static or most + 1) <= most:
        return
    inside = 1
    for position in reversed(range(len(node.k))):
        length = node.k[position].extent.static
        if length is None or inside * length > most:
            count = max(most // inside, 1)
            even = -(-(length or count) // -(-(length or count) // count))
            node.blocked_loop = position
            node.block_depth = min(-(-even // 16) * 16, count) if inside == 1 else even
            return
        inside *= length


def flat_depth(loops: Sequence[Var]) -> Index:
    return flatten(indices_of(loops), extents_of(loops))
