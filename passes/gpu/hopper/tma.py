"""Tensor maps, and the copies that use them.

IREE passes a kernel only pointers and 32-bit scalars, so each workgroup writes its own maps as it starts.
They are therefore right at any size and address, in a replayed graph too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...codegen.writer import Value
from ...loops.buffer import Buffer
from ...loops.expr import Rewriter, in_range
from ...loops.index import Index, Var, as_index, maximum
from ...step import Decline
from ..cuda import CudaEmitter
from ..tiles import Operand
from .boxes import TensorView, ends_in_zeros, view_of
from .tiles import Arena, PlacedTile, SwizzledTile
from .warps import one_lane, sync_warp

_MAP_BYTES = 128
# As tensormap.replace numbers them, which is not as the driver does.
_ELEMENT_TYPES = {"f16": 6, "bf16": 10}
_SWIZZLE_MODES = {32: 1, 64: 2, 128: 3}


@dataclass(frozen=True)
class TileSource:
    """Where a tile lies in global memory. Each of its panels is one box."""

    view: TensorView
    tile: SwizzledTile

    @property
    def nbytes(self) -> int:
        """What copying one tile adds to its mbarrier."""
        return self.view.box_bytes * self.tile.panels


def source_of(operand: Operand, tile: SwizzledTile) -> TileSource | Decline:
    """For tiles that are zero beyond both of the operand's edges."""
    inner, outer = (operand.k, operand.row) if tile.along_k else (operand.row, operand.k)
    view = view_of(operand.value, tile.dtype, {inner: tile.span // 2, outer: tile.lines})
    if isinstance(view, Decline):
        return view
    first, second, *_ = view.axes
    if not (ends_in_zeros(first, inner, tile.length) and ends_in_zeros(second, outer, tile.lines)):
        return Decline("its last tile would run into other data")
    return TileSource(view, tile)


@dataclass(frozen=True)
class TensorMap:
    g: CudaEmitter
    source: TileSource
    address: Value

    def acquire(self) -> None:
        """Each thread that copies must do this first."""
        self.g.ptx(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {_MAP_BYTES}", [self.address])
        # Triton adds these, for a fence that ptxas leaves out.
        self.g.ptx("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0", [])

    def load(self, target: PlacedTile, corner: Mapping[Var, Index], mbarrier: Index) -> None:
        """By one thread. `corner` has the first value of the tile's variables, and any others unbound."""
        text = "shared::cluster.global.mbarrier::complete_tx::bytes [$0], {box}, [$1]"
        self._copy(text, target, corner, [self.g.index(mbarrier)])

    def store(self, source: PlacedTile, corner: Mapping[Var, Index]) -> None:
        """By one thread, as a group of its own. It skips what lies outside the tensor."""
        self._copy("global.shared::cta.bulk_group {box}, [$0]", source, corner, [])
        self.g.ptx("cp.async.bulk.commit_group", [])

    def _copy(self, text: str, placed: PlacedTile, corner: Mapping[Var, Index], more: list[Value]) -> None:
        g, tile, axes = self.g, self.source.tile, self.source.view.axes
        first, *others = (Rewriter(dict(corner)).index(axis.coordinate) for axis in axes)
        coordinates = ", ".join(f"${len(more) + 2 + n}" for n in range(len(axes)))
        box = f"[${len(more) + 1}, {{{coordinates}}}]"
        for panel in range(tile.panels):
            shared = g.index(placed.address + panel * tile.lines * tile.span)
            operands = [shared, *more, self.address, *map(g.index, (first + panel * tile.span // 2, *others))]
            g.ptx(f"cp.async.bulk.tensor.{len(axes)}d.{text.format(box=box)}", operands)


def await_stores(g: CudaEmitter, unfinished: int) -> None:
    """Until all but the last `unfinished` of this thread's stores have read their shared memory."""
    g.ptx(f"cp.async.bulk.wait_group.read {unfinished}", [])


def memory_for_maps(count: Index) -> Buffer:
    """For that many maps in a whole launch. It takes one of the kernel's bindings."""
    return Buffer((count, as_index(_MAP_BYTES // 4)), "i32", order=(0, 1))


def write_maps(
    g: CudaEmitter, arena: Arena, warp: Index, sources: Sequence[TileSource], memory: Buffer, first: Index
) -> list[TensorMap]:
    """A warp writes each, at number `first` onwards. A barrier of the whole workgroup must follow."""
    drafts, maps = arena.take_small(len(sources), _MAP_BYTES), []
    g.will_write(memory)
    for number, source in enumerate(sources):
        address = g.byte_address(memory, g.index((first + number) * (_MAP_BYTES // 4)))
        maps.append(TensorMap(g, source, address))
        draft = drafts + number * _MAP_BYTES
        with g.where(in_range(warp - number, 1)):
            g.ptx("st.shared.b32 [$0], $1", [g.index(draft + g.thread % 32 * 4), g.constant(0, "i32")])
            sync_warp(g)
            with one_lane(g):
                _fill(g, g.index(draft), source)
            sync_warp(g)
            publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
            g.ptx(f"{publish} [$0], [$1], {_MAP_BYTES}", [address, g.index(draft)])
    return maps


def _fill(g: CudaEmitter, draft: Value, source: TileSource) -> None:
    def put(field: str, value: int | Value, axis: int | None = None) -> None:
        bits = 64 if field in ("global_address", "global_stride") else 32
        given = "" if axis is None else f"{axis}, "
        given += str(value) if isinstance(value, int) else "$1"
        text = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} [$0], {given}"
        g.ptx(text, [draft] if isinstance(value, int) else [draft, value])

    view = source.view
    put("global_address", g.byte_address(view.buffer, g.index(view.start)))
    put("rank", len(view.axes) - 1)
    for number, axis in enumerate(view.axes):
        put("box_dim", g.constant(axis.box, "i32"), number)
        put("global_dim", g.index(maximum(axis.size, 1)), number)
        put("element_stride", g.constant(1, "i32"), number)
        if number:
            put("global_stride", g.index(axis.stride * 2, "i64"), number - 1)
    put("elemtype", _ELEMENT_TYPES[source.tile.dtype])
    put("interleave_layout", 0)
    put("swizzle_mode", _SWIZZLE_MODES[source.tile.span])
    put("fill_mode", 0)
