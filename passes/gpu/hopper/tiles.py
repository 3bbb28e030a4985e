"""Tiles of halves in shared memory, in the layout that TMA writes and wgmma reads. Addresses count bytes."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...loops.index import Index, IndexLike, as_index
from ..cuda import CudaEmitter
from ..shared import Shared

# The swizzle is a function of the address, and repeats after this many bytes.
_PERIOD = 1024
_SMALL_BYTES = 1024
# What an arena needs beside its tiles: room to align them, and for mbarriers and tensor maps.
ARENA_OVERHEAD = _PERIOD + _SMALL_BYTES


@dataclass(frozen=True)
class SwizzledTile:
    """`rows` of m or n by `depth` of k, both multiples of 16.

    The contiguous axis is cut into panels, `span` bytes wide. In a panel, each line follows the last, and
    the 16-byte pieces of a line are shuffled by its number.
    """

    rows: int
    depth: int
    dtype: str
    along_k: bool  # Which axis is contiguous.

    @property
    def lines(self) -> int:
        return self.rows if self.along_k else self.depth

    @property
    def length(self) -> int:
        return self.depth if self.along_k else self.rows

    @property
    def span(self) -> int:
        return next(span for span in (128, 64, 32) if 2 * self.length % span == 0)

    @property
    def panels(self) -> int:
        return 2 * self.length // self.span

    @property
    def nbytes(self) -> int:
        return -(-2 * self.rows * self.depth // _PERIOD) * _PERIOD

    def offset(self, row: IndexLike, k: IndexLike) -> Index:
        """Before the shuffle, which leaves every eighth line as it is."""
        line, element = (row, k) if self.along_k else (k, row)
        byte = as_index(element) * 2
        return (byte // self.span * self.lines + line) * self.span + byte % self.span


@dataclass(frozen=True)
class PlacedTile:
    tile: SwizzledTile
    address: Index


class Arena:
    """Hands out a kernel's shared memory. Make it where all threads pass, and take `tile_bytes` at most."""

    def __init__(self, g: CudaEmitter, tile_bytes: int) -> None:
        memory = Shared(g, (tile_bytes + ARENA_OVERHEAD) // 4, "i32")
        start = g.named("shared", g.base_address(memory.name, memory.type, "i32"), 2**30)
        self._start = g.let("arena", (start + _PERIOD - 1) // _PERIOD, 2**20) * _PERIOD
        self._tile_bytes = tile_bytes
        self.clear()

    def clear(self) -> None:
        """Starts again, for another node's workgroups."""
        self._tiles = self._small = 0

    def take(self, nbytes: int) -> Index:
        assert nbytes % _PERIOD == 0 and self._tiles + nbytes <= self._tile_bytes
        self._tiles += nbytes
        return self._start + (self._tiles - nbytes)

    def take_small(self, count: int, size: int) -> Index:
        """For `count` mbarriers or tensor maps, aligned to their `size`."""
        first = -(-self._small // size) * size
        self._small = first + count * size
        assert self._small <= _SMALL_BYTES
        return self._start + self._tile_bytes + first


def laid_out(tiles: tuple[SwizzledTile, ...], address: Index) -> Iterator[PlacedTile]:
    for tile in tiles:
        yield PlacedTile(tile, address)
        address += tile.nbytes
