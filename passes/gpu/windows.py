"""Joins a convolution and the depthwise convolution or pooling that reads it.

A workgroup computes a patch of the first, with the margin that its windows need, and leaves it in shared
memory. The margins are computed twice, but the tensor between the two is never stored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace

from ..loops.domain import extents_of, volume
from ..loops.expr import Expr, Rewriter, slot
from ..loops.index import ONE, Index, Var, as_index, ceil_div, flatten, maximum, minimum, unflatten
from ..loops.nodes import Contraction, Map, Node
from ..step import Decline
from .device import Device
from .matmul_plan import ProductPlanner
from .patches_plan import PatchPlanner

_FEWEST_TAPS, _MOST_TAPS = 4, 25
# In multiplications on one processor: what a launch costs, and what storing and loading an element does.
_LAUNCH_TIME, _ELEMENT_TIME = 400_000, 100


@dataclass(frozen=True)
class Axis:
    """Window number `place` covers `span` elements from `stride * place + first`."""

    place: Var
    stride: int
    first: int
    span: int
    windows: int = 1  # In one patch.

    @property
    def length(self) -> int:
        return (self.windows - 1) * self.stride + self.span

    @property
    def patches(self) -> Index:
        return ceil_div(self.place.extent, self.windows)


@dataclass(eq=False)
class Windowed(Contraction):
    """`batch` counts patches, and `m` a patch's elements, at each of which `value` is computed from `result`.

    The stores are over `image`, `n` and the axes' places. They read `value` at each of `taps`, which are
    distances in `m` from a window's corner.
    """

    _: KW_ONLY
    value: Expr
    image: Var
    axes: tuple[Axis, Axis]
    taps: tuple[int, ...]

    def tap(self, number: int) -> Expr:
        return slot(f"tap{number}", self.dtype)

    @property
    def slots(self) -> tuple[Expr, ...]:
        return self.result, *map(self.tap, range(len(self.taps)))


@dataclass(frozen=True)
class _Windows:
    """How a node reads a convolution's result."""

    node: Map
    reads: list[Expr]
    image: Var
    channel: Var
    axes: tuple[Axis, Axis]


def joined(node: Contraction, windows: _Windows, device: Device, tf32: bool) -> Windowed | Decline:
    apart, _ = ProductPlanner(node, device, tf32).best()
    apart += _LAUNCH_TIME + _ELEMENT_TIME * node.writes[0].numel.example // device.processors
    time, fused = min(_forms(node, windows, device, tf32), key=lambda form: form[0], default=(0, None))
    if fused is None:
        return Decline("no tile can hold a patch")
    return fused if time <= apart else Decline("computing the margins twice would cost more than it saves")


def windows_on(node: Contraction, reader: Node) -> _Windows | None:
    (store,) = node.stores
    reads = [found for found in reader.loads if found.buffer is store.buffer]
    if not isinstance(reader, Map) or len(store.indices) != 4 or not _FEWEST_TAPS <= len(reads) <= _MOST_TAPS:
        return None
    images, channels, *sizes = store.buffer.shape
    row, *place = unflatten(node.m.index, [images, *sizes])
    if store.indices != (row, node.n.index, *place) or node.batch.extent != 1 or reads[0].dtype != node.dtype:
        return None
    down, across = (_axis([found.indices[axis] for found in reads]) for axis in (2, 3))
    image, channel = (
        next(iter(reads[0].indices[axis].variables), Var(f"only{axis}", ONE)) for axis in (0, 1)
    )
    if (
        down is None
        or across is None
        or any(found.indices[:2] != (image.index, channel.index) for found in reads)
    ):
        return None
    loops = {image, channel, down.place, across.place}
    if len(loops) < 4 or volume(loops) != volume(reader.variables):
        return None
    is_whole = extents_of([image, channel]) == (images, channels) and all(size.static for size in sizes)
    return _Windows(reader, reads, image, channel, (down, across)) if is_whole else None


def _axis(indices: Sequence[Index]) -> Axis | None:
    if len(indices[0].variables) != 1:
        return None
    (place,) = indices[0].variables
    stride = indices[0].stride(place)
    if stride is None or (stride.static or 0) < 1 or place.extent.static is None:
        return None
    offsets = [(index - stride * place.index).static for index in indices]
    known = [offset for offset in offsets if offset is not None]
    return Axis(place, stride.example, min(known), max(known) - min(known) + 1) if known == offsets else None


def _forms(
    node: Contraction, windows: _Windows, device: Device, tf32: bool
) -> Iterator[tuple[float, Windowed]]:
    """The fused kernel with each tile that can hold a patch, and its time."""
    for rows in PatchPlanner(node, device, tf32).heights():
        if (axes := _patched(*windows.axes, rows)) is None:
            continue
        fused = _fused(node, windows, axes)
        planner = PatchPlanner(fused, device, tf32)
        for time, plan in planner.ranked(planner.instruction, device.processors):
            if plan.rows == rows:
                yield time, fused


def _patched(down: Axis, across: Axis, elements: int) -> tuple[Axis, Axis] | None:
    """The shape of patch that covers the image in the fewest workgroups."""
    shapes = []
    for width in range(1, across.place.extent.example + 1):
        wide = replace(across, windows=width)
        if (height := (elements // wide.length - down.span) // down.stride + 1) > 0:
            shapes.append((replace(down, windows=min(height, down.place.extent.example)), wide))
    return min(shapes, key=lambda axes: (axes[0].patches * axes[1].patches).example, default=None)


def _fused(node: Contraction, windows: _Windows, axes: tuple[Axis, Axis]) -> Windowed:
    (store,), (down, across) = node.stores, axes
    images, _, *sizes = store.buffer.shape
    batch, m = Var("b", images * down.patches * across.patches), Var("m", down.length * across.length)
    image, *corner = unflatten(batch.index, [images, down.patches, across.patches])
    inside = unflatten(m.index, [as_index(down.length), as_index(across.length)])
    # Outside the image, where no window reads it, a patch repeats the edge.
    place = [
        minimum(maximum(number * axis.windows * axis.stride + axis.first + offset, 0), size - 1)
        for axis, number, offset, size in zip(axes, corner, inside, sizes, strict=True)
    ]
    at = Rewriter({node.m: flatten([image, *place], [images, *sizes])})
    corners = [(found.indices[2] - down.first, found.indices[3] - across.first) for found in windows.reads]
    fused = Windowed(
        *(batch, m, node.n, node.dtype, [], node.k, at(node.lhs), node.rhs),
        value=at(store.value),
        image=windows.image,
        axes=axes,
        taps=tuple(y.example * across.length + x.example for y, x in corners),
        operand_dtype=node.operand_dtype,
        origins=node.origins,
    )
    slots = {found: fused.tap(number) for number, found in enumerate(windows.reads)}
    fused.stores = [
        each.rewritten(Rewriter({windows.channel: node.n.index}, slots)) for each in windows.node.stores
    ]
    fused.inherit(windows.node)
    return fused
