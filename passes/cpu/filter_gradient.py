"""The gradient of a convolution's filters: a long sum over places, of gradient(m) times window(n).

As written, a vector along n gathers from several rows of the image. Each form here reads whole vectors.
Winograd's has the error of the forward transform, and the same direct sum for results that are not finite.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, split_loops, volume
from ..loops.expr import Expr, Rewriter, guarded, load, nonneg, positions, slot, substitute
from ..loops.index import ONE, ZERO, Index, Var, as_index, ceil_div, flatten, unflatten
from ..loops.loop_pass import Replacement
from ..loops.nodes import Contraction, Map, Node, Store
from ..schedule.inline import inline_into
from . import winograd
from .algorithms import swap_operands
from .packing import runs_along

# Below this depth the results, which these forms store with a stride, cost more than the gathers do.
_FEWEST_PLACES = 1024
_FEWEST_CHANNELS = 16
_TILE = 4


@dataclass(frozen=True)
class _Window:
    """A product's operands with n split into a channel and taps, and k into images and places."""

    channel: Var
    taps: list[Var]
    depth: list[Var]
    gradient: Expr
    image: Expr

    @property
    def has_channel_vectors(self) -> bool:
        return self.channel.extent.example >= _FEWEST_CHANNELS and runs_along(self.image, self.channel)


def by_winograd(node: Contraction, producers: Mapping[Buffer, Node]) -> Replacement | None:
    window = _window_of(node)
    if window is None or not window.has_channel_vectors or not _slides_3x3(window):
        return None
    if node.dtype != "f32" or not node.m.extent.static:
        return None
    return Replacement("filter gradient", _by_winograd(node, window, producers))


def restate(node: Contraction) -> Replacement | None:
    if (window := _window_of(node)) is None:
        return None
    if window.has_channel_vectors:
        return Replacement("a product for each tap", [_by_tap(node, window)])
    swap_operands(node)
    return Replacement("transposed", [node])


def _window_of(node: Contraction) -> _Window | None:
    if node.rhs.op != "load" or volume(node.k).example < _FEWEST_PLACES or node.batch.extent != 1:
        return None
    if runs_along(node.rhs, node.n) or not runs_along(node.lhs, node.m):
        return None
    columns, by_column = split_loops([node.n], positions([node.rhs]))
    depth, by_place = split_loops(node.k, positions([node.lhs, node.rhs]))
    if len(columns) < 2:
        return None
    split = by_column | by_place
    return _Window(columns[0], columns[1:], depth, substitute(node.lhs, split), substitute(node.rhs, split))


def _slides_3x3(window: _Window) -> bool:
    if extents_of(window.taps) != (3, 3) or len(window.depth) < 2 or not window.channel.extent.static:
        return False
    address, places = window.image.address, window.depth[-2:]
    return all(place.extent.example >= 2 * _TILE for place in places) and all(
        address.stride(tap) is not None and address.stride(tap) == address.stride(place)
        for tap, place in zip(window.taps, places, strict=True)
    )


def _by_tap(node: Contraction, window: _Window) -> Contraction:
    """A product for each tap, with the lanes along the channels."""
    tap, channel = Var("b", volume(window.taps)), Var("n", window.channel.extent)
    place = Rewriter({node.batch: ZERO, node.n: channel.index * tap.extent + tap.index})
    stores = [store.rewritten(place) for store in node.stores]
    operands = place(node.lhs), place(node.rhs)
    return Contraction(
        tap,
        node.m,
        channel,
        node.dtype,
        stores,
        node.k,
        *operands,
        origins=node.origins,
        operand_dtype=node.operand_dtype,
        is_convolution=node.is_convolution,
    )


def _by_winograd(node: Contraction, window: _Window, producers: Mapping[Buffer, Node]) -> list[Node]:
    """The forward algorithm is linear in the filter, so its transpose gives the filter's gradient."""
    of_input, of_filter, of_output = winograd.matrices(_TILE)
    *images, down, across = window.depth
    places, channel, filters = (down, across), window.channel, node.m
    corners = [Var(f"tile{n}", ceil_div(place.extent, _TILE)) for n, place in enumerate(places)]
    tiles = (*images, *corners)
    point, row = Var("b", (_TILE + 2) ** 2), Var("k", volume(tiles))

    def transformed(lanes: Var, matrix: np.ndarray, value: Expr, axes: Sequence[Var]) -> Map:
        """Tiles of `value` along `axes`, with zeros past its end."""
        span = matrix.shape[1]

        def element(*offsets: int) -> Expr:
            reach = [c.index * _TILE + offset for c, offset in zip(corners, offsets, strict=True)]
            inside = [nonneg(p.extent + span - _TILE - 1 - at) for p, at in zip(places, reach, strict=True)]
            return guarded(inside[0] & inside[1], substitute(value, dict(zip(axes, reach, strict=True))), 0)

        values = winograd.transformed(matrix, [[element(y, x) for x in range(span)] for y in range(span)])
        buffer = Buffer((point.extent, row.extent, lanes.extent), "f32", order=(0, 1, 2))
        tile = flatten(indices_of(tiles), extents_of(tiles))
        stores = [Store(buffer, (as_index(n), tile, lanes.index), each) for n, each in enumerate(values)]
        return Map((*tiles, lanes), stores, origins=node.origins)

    # An input depends on a place and a tap only through their sum, so the taps can carry all of it.
    inputs = transformed(
        channel, of_input, substitute(window.image, dict.fromkeys(places, ZERO)), window.taps
    )
    gradients = transformed(filters, of_output.T, window.gradient, places)

    n = Var("n", channel.extent)
    sums = Buffer((point.extent, filters.extent, n.extent), "f32", order=(0, 1, 2))
    products = Contraction(
        *(
            point,
            filters,
            n,
            "f32",
            [Store(sums, indices_of((point, filters, n)), slot("result", "f32"))],
            (row,),
        ),
        load(gradients.writes[0], indices_of((point, row, filters))),
        load(inputs.writes[0], indices_of((point, row, n))),
        is_convolution=node.is_convolution,
        origins=node.origins,
    )

    # Each filter is an image of one 3x3 tile.
    own, m, span = Var("image", filters.extent), Var("m", filters.extent * 9), _TILE + 2
    square = [
        [load(sums, [as_index(y * span + x), own.index, n.index]) for x in range(span)] for y in range(span)
    ]
    which, tap = unflatten(m.index, [filters.extent, as_index(9)])
    place = Rewriter({filters: which, node.n: n.index * 9 + tap})
    size: tuple[Index, ...] = (as_index(3), as_index(3))
    outputs = winograd.OutputTransform(
        *(node.batch, m, n, "f32", [store.rewritten(place) for store in node.stores]),
        *((own, Var("tile0", ONE), Var("tile1", ONE)), size, winograd.transformed(of_filter.T, square)),
        *(node.k, place(node.lhs * node.rhs)),
        origins=node.origins,
    )
    for source in inputs.reads:
        if isinstance(padding := producers.get(source), Map) and winograd.only_pads(padding):
            inline_into(inputs, padding)
            inline_into(outputs, padding)
    return [inputs, gradients, products, outputs]
