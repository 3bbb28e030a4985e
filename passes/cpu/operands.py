"""Decides which operands of a product are packed at load or ahead of it, and which it copies for itself."""

from collections.abc import Sequence
from dataclasses import fields

from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, split_loops
from ..loops.expr import Expr, guarded, load, nonneg, positions, substitute
from ..loops.index import ZERO, Var, ceil_div, minimum
from ..loops.nodes import Contraction, Map, Node, Store
from ..loops.quantised import is_decoded
from ..schedule.phases import hoist_if_constant
from .blocking import MOST_ROWS, Blocking
from .machine import Machine
from .packed import Packed, packed_dtype
from .packing import runs_along
from .pairs import pair_up, wants_pairs
from .tile import Tile, ranked_tiles


def with_packed_operands(source: Contraction, machine: Machine) -> tuple[list[Node], Packed]:
    """The nodes that pack operands ahead of the product, and the product."""
    node = Packed(**{item.name: getattr(source, item.name) for item in fields(source)})
    _split_depth(node)
    pairing = pair_up(node) if wants_pairs(node, machine) else None
    ahead, node.is_paired = pairing or [], pairing is not None
    tile = ranked_tiles(machine, node.n.extent, node.multiplied_as)[0].fitted(node.m.extent)
    packing = _pack_rhs(node, tile, machine)
    # A copy inside the product is repeated for each block of rows, but needs no memory of its own.
    is_bulky = packing.writes[0].nbytes.example > 16 * machine.cache_bytes
    if packing.at_load or node.m.extent.example > MOST_ROWS * (4 if is_bulky else 1):
        ahead.append(packing)
        panel, column = node.n.index // tile.width, node.n.index % tile.width
        batch = node.batch.index if node.batch in node.rhs.variables else ZERO
        node.rhs = load(packing.writes[0], [batch, panel, *indices_of(node.k), column])
        node.panel_width = tile.width
    if not Blocking(node.in_words(), machine, tile).can_reach_lhs():
        ahead.append(_pack_lhs(node, tile))
    return ahead, node


def _split_depth(node: Contraction) -> None:
    loops, split = split_loops(node.k, positions([node.lhs, node.rhs]))
    node.lhs, node.rhs = substitute(node.lhs, split), substitute(node.rhs, split)
    node.k = tuple(loops) or (Var("k", 1),)


def _filling(node: Node, variables: Sequence[Var], dtype: str, value: Expr) -> Map:
    buffer = Buffer(extents_of(variables), dtype, order=tuple(range(len(variables))))
    filling = Map(tuple(variables), [Store(buffer, indices_of(variables), value)], origins=node.origins[:1])
    if not is_decoded(value):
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


def _pack_rhs(node: Packed, tile: Tile, machine: Machine) -> Map:
    panel, column, value = _panels(node.rhs, node.n, tile.width)
    dtype = packed_dtype(node, machine)
    return _filling(node, [_own_batch(node, node.rhs), panel, *node.k, column], dtype, value)


def _pack_lhs(node: Packed, tile: Tile) -> Map:
    batch = _own_batch(node, node.lhs)
    if node.in_words().has_lhs_by_columns:
        height = 4 * tile.rows
        panel, column, value = _panels(node.lhs, node.m, height)
        packing = _filling(node, [batch, panel, *node.k, column], node.dtype, value)
        indices = [batch.index, node.m.index // height, *indices_of(node.k), node.m.index % height]
    else:
        packing = _filling(node, [batch, node.m, *node.k], node.dtype, node.lhs)
        indices = [batch.index, node.m.index, *indices_of(node.k)]
    node.lhs = load(packing.writes[0], indices)
    return packing
