"""A 3x3 convolution of stride one as products of transformed tiles (Lavin and Gray, 2015).

A 4x4 tile takes a quarter of the multiplications, and a 2x2 tile four ninths. The error grows to
about 1e-5 of the largest result. A NaN or an infinity would spread over its tile, so a tile that has
one is computed again, directly.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Expr, Rewriter, guarded, load, nonneg, slot, substitute
from ..loops.index import Index, IndexLike, Var, as_index, ceil_div, flatten, product
from ..loops.loop_pass import Replacement
from ..loops.nodes import Contraction, Map, Node, Product, Store
from ..schedule.inline import inline_into
from ..schedule.phases import hoist_if_constant
from ..step import Decline
from .elementwise import emit_map
from .emitter import CpuEmitter
from .machine import Machine
from .packing import runs_along

_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2)}
_FEWEST_CHANNELS = 16
_MOST_FILTERS = 2048
_LONGEST_RUN = 64


@dataclass(eq=False)
class OutputTransform(Product):
    """`values` are a tile's results, row by row, over (image, tile row, tile column) and n.

    The sum of `term` over `k` is the same result, computed directly.
    """

    tiles: tuple[Var, ...]
    output_size: tuple[Index, ...]
    values: list[Expr]
    k: tuple[Var, ...]
    term: Expr

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.batch, self.m, self.n


def matrices(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transforms of the input, the filter and the output, by interpolation at `_POINTS` and infinity."""
    points = np.array(_POINTS[size], float)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(size + 2)).T
    # Moves the fractions to the filter, which is transformed once.
    scale = np.array([min(abs(x) for x in row if abs(x) > 1e-9) for row in interpolation])[:, None]
    return np.round(interpolation / scale, 9), evaluation(3) * scale, evaluation(size).T


def _combined(weights: Sequence[float], terms: Sequence[Expr]) -> Expr:
    """Even and odd terms are summed apart, since the rows for opposite points share those sums."""

    def part(parity: int) -> tuple[float, Expr] | None:
        pairs = [(w, t) for w, t in list(zip(weights, terms, strict=True))[parity::2] if w]
        if not pairs:
            return None
        unit = min((w for w, _ in pairs), key=abs)
        return unit, reduce(Expr.__add__, [t * float(w / unit) for w, t in pairs])

    return reduce(Expr.__add__, [found[1] * float(found[0]) for found in (part(0), part(1)) if found])


def transformed(matrix: np.ndarray, square: Sequence[Sequence[Expr]]) -> list[Expr]:
    """matrix @ square @ matrix.T, row by row."""
    half = [[_combined(row, column) for column in zip(*square, strict=True)] for row in matrix]
    return [_combined(row, line) for line in half for row in matrix]


def _best_size(node: Contraction, weights_are_constant: bool, speedup: int) -> int | None:
    """By cycles for each channel and filter: arithmetic, transforms, and streaming the weights."""
    height, width = (size.example for size in node.output_size)
    images = max(node.m.extent.example // max(height * width, 1), 1)
    moving = 0.6 * (1 / node.k[-1].extent.example + 1 / node.n.extent.example)

    def cycles(size: int) -> float:
        tiles = images * -(-height // size) * -(-width // size)
        streaming = 0.8 if weights_are_constant else 3.0
        # Narrow weights would have stayed in a cache, which eight times their bytes then crowd.
        multiplying = tiles / 14 + streaming if speedup > 1 else max(tiles / 14, streaming)
        return (size + 2) ** 2 * (multiplying + tiles * moving)

    size = min(_POINTS, key=cycles)
    return size if cycles(size) < 0.85 * 9 * max(images * height * width / 14, 0.8) / speedup else None


def transform(
    node: Contraction, producers: Mapping[Buffer, Node], speedup: int = 1
) -> Replacement | Decline | None:
    """`speedup` is how much faster than f32 the direct product would multiply."""
    *taps, channel = node.k
    if extents_of(taps) != (3, 3):
        return None
    if len(node.output_size) != 2 or node.batch.extent != 1 or node.dtype != "f32":
        return Decline("it has a stride, a dilation or groups, or is not computed in f32")
    channels, filter_count = channel.extent.static or 0, node.n.extent.static or 0
    if channels < _FEWEST_CHANNELS or not _FEWEST_CHANNELS <= filter_count <= _MOST_FILTERS:
        return Decline(
            f"it needs {_FEWEST_CHANNELS} channels, and {_FEWEST_CHANNELS} to {_MOST_FILTERS} filters"
        )
    size = _best_size(node, node.rhs.is_constant, speedup)
    if size is None:
        return Decline("the transforms would cost more than they save")
    of_input, of_filter, of_output = matrices(size)
    images = node.m.extent // product(node.output_size)
    tiles = (
        Var("image", images),
        *(Var(f"tile{n}", ceil_div(s, size)) for n, s in enumerate(node.output_size)),
    )
    point, row = Var("b", (size + 2) ** 2), Var("m", volume(tiles))
    tile = flatten(indices_of(tiles), extents_of(tiles))

    def spread(
        variables: Sequence[Var], indices: Sequence[Index], shape: Sequence[Index], values: list[Expr]
    ) -> Map:
        buffer = _by_point(point, shape)
        stores = [Store(buffer, (as_index(n), *indices), value) for n, value in enumerate(values)]
        return Map(tuple(variables), stores, origins=node.origins)

    square = [[_input(node, tiles, size, (y, x)) for x in range(size + 2)] for y in range(size + 2)]
    inputs = spread(
        [*tiles, channel], [tile, channel.index], [row.extent, channel.extent], transformed(of_input, square)
    )

    window = [
        [substitute(node.rhs, {taps[0]: as_index(y), taps[1]: as_index(x)}) for x in range(3)]
        for y in range(3)
    ]
    pair = (channel, node.n)
    filters = spread(pair, indices_of(pair), extents_of(pair), transformed(of_filter, window))
    hoist_if_constant(filters)

    sums = _by_point(point, [row.extent, node.n.extent])
    products = Contraction(
        *(
            point,
            row,
            node.n,
            node.dtype,
            [Store(sums, indices_of((point, row, node.n)), slot("result", node.dtype))],
        ),
        (channel,),
        load(inputs.writes[0], indices_of((point, row, channel))),
        load(filters.writes[0], indices_of((point, *pair))),
        is_convolution=True,
        origins=node.origins,
    )
    square = [
        [load(sums, [as_index(y * (size + 2) + x), tile, node.n.index]) for x in range(size + 2)]
        for y in range(size + 2)
    ]
    values = transformed(of_output, square)
    outputs = OutputTransform(
        node.batch,
        node.m,
        node.n,
        node.dtype,
        node.stores,
        tiles,
        node.output_size,
        values,
        node.k,
        node.lhs * node.rhs,
    )
    outputs.origins = node.origins
    for source in inputs.reads:
        if isinstance(padding := producers.get(source), Map) and only_pads(padding):
            inline_into(inputs, padding)
            inline_into(outputs, padding)
    is_narrow = node.rhs.is_constant and any(each.buffer.dtype != "f32" for each in node.rhs.loads)
    return Replacement(
        f"{size}x{size} tiles" + ", of weights widened at load" * is_narrow,
        [filters, inputs, products, outputs],
    )


def only_pads(node: Map) -> bool:
    value = node.stores[0].value
    return (
        len(node.stores) == 1
        and value.op == "guarded"
        and all(a.op in ("load", "const") for a in value.args[1:])
    )


def _by_point(point: Var, shape: Sequence[Index]) -> Buffer:
    return Buffer((point.extent, *shape), "f32", order=(0, 1, 2))


def _input(node: Contraction, tiles: Sequence[Var], size: int, offsets: tuple[int, int]) -> Expr:
    """The padded input under a tile, and zero past its end."""
    image, *corner = indices_of(tiles)
    place = [Var(f"place{n}", extent) for n, extent in enumerate(node.output_size)]
    position = flatten([image, *indices_of(place)], [tiles[0].extent, *node.output_size])
    window = substitute(node.lhs, {node.m: position})
    # An input depends on a place and a tap only through their sum, so the taps can carry all of it.
    reach = [start * size + offset for start, offset in zip(corner, offsets, strict=True)]
    value = substitute(window, dict.fromkeys(place, as_index(0)) | dict(zip(node.k, reach, strict=False)))
    inside = [nonneg(extent + 1 - at) for extent, at in zip(node.output_size, reach, strict=True)]
    return guarded(inside[0] & inside[1], value, 0)


def emit_output_transform(e: CpuEmitter, node: OutputTransform) -> None:
    size, filters = round(len(node.values) ** 0.5), node.n.extent
    (image, down, across), (height, width) = node.tiles, node.output_size
    count = _tiles_in_a_run(node, size, e.machine)
    run, pitch = e.variable("run", ceil_div(across.extent, count)), count * size
    results = e.scratch(size * pitch * filters.example, node.dtype)

    def held(y: IndexLike, x: IndexLike, n: Index) -> Expr:
        return load(results, [(y * pitch + x) * filters + n])

    def position(y: Var, x: Index) -> Index:
        # Named, so that their ranges tell the epilogue's divisions apart.
        place = e.let("place", down.index * size + y.index, height), x
        return flatten([image.index, *place], [image.extent, height, width])

    with e.shared_nest([image, down, run], node.m.extent * filters * 8 // e.machine.lanes):
        y = e.variable("inside", e.block(down.index, size, height))
        tile = e.variable("tile", e.block(run.index, count, across.extent))
        with e.nest([tile]):
            number = e.let("tile", run.index * count + tile.index, across.extent)
            own = [held(n // size, tile.index * size + n % size, node.n.index) for n in range(size**2)]
            values = map(Rewriter({across: number}), node.values)
            emit_map(e, [node.n], [Store(results, at.indices, v) for at, v in zip(own, values, strict=True)])
            x = e.variable("inside", e.block(number, size, width))
            with e.when(_has_no_number(e, own, size, node.n)), e.nest([y, x]):
                place = position(y, e.let("place", number * size + x.index, width))
                target = held(y.index, tile.index * size + x.index, node.n.index)
                _sum_directly(e, node, substitute(node.term, {node.m: place}), target)
        x = e.variable("inside", e.block(run.index, pitch, width))
        with e.nest([y, x] if count == 1 else [y]):
            column = run.index * pitch + x.index
            place = position(y, e.let("place", column, width) if count == 1 else column)
            rewrite = Rewriter({node.m: place}, {node.result: held(y.index, x.index, node.n.index)})
            emit_map(e, [node.n] if count == 1 else [x, node.n], [s.rewritten(rewrite) for s in node.stores])


def _tiles_in_a_run(node: OutputTransform, size: int, machine: Machine) -> int:
    """Channels-first results are stored a stretch of a line at a time, not a channel in each lane."""
    if runs_along(node.stores[0].target, node.n):
        return 1
    fitting = machine.scratch_bytes // 2 // (4 * size**2 * node.n.extent.example)
    return max(min(_LONGEST_RUN // size, fitting, node.tiles[-1].extent.example), 1)


def _has_no_number(e: CpuEmitter, tile: Sequence[Expr], size: int, n: Var) -> Value:
    """Between them, the corners of a tile depend on all that went into it."""

    def step(position: Index, totals: list[Value]) -> list[Value]:
        corners = [substitute(tile[at], {n: position}) for at in (0, size - 1, -size, -1)]
        return [e.combine("add", totals[0], e.value(reduce(Expr.__add__, corners)))]

    (totals,) = e.vector_fold(n.extent, e.machine.lanes, [e.constant(0, "f32", e.machine.lanes)], step)
    total = e.wrap(e.across_lanes("add", totals))
    return e.value(~(abs(total) < math.inf))


def _sum_directly(e: CpuEmitter, node: OutputTransform, term: Expr, target: Expr) -> None:
    def over(loops: Sequence[Var], totals: list[Value]) -> list[Value]:
        if not loops:
            return [e.combine("add", totals[0], e.value(term))]
        return e.fold(loops[0], totals, lambda inner: over(loops[1:], inner))

    with e.nest([node.n]):
        e.store(target.buffer, target.address, over(node.k, [e.constant(0, "f32")])[0])
