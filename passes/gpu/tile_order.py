"""The order in which workgroups take a product's tiles."""

import math

from ..loops.index import Index, minimum, unflatten
from .emitter import GpuEmitter


def band_of(rows: int, columns: int, processors: int) -> int:
    """How many rows of tiles make those that run at one time cover a square, which reads the least."""
    return 1 << round(math.log2(max(math.sqrt(processors * columns / rows), 1)))


def tile_at(
    g: GpuEmitter, number: Index, counts: tuple[Index, Index, Index], shape: tuple[int, int]
) -> tuple[Index, Index, Index]:
    """The batch, row and column of a tile, of `counts` of each.

    Tiles go down a band of rows, and then along it, so neighbours in time find their operands in L2.
    """
    batches, down, across = counts
    band = band_of(*shape, g.device.processors)
    batch, within = unflatten(number, [batches, down * across])
    within = g.let("tile", within, down * across)
    if across == 1 or 0 < (down.static or 0) <= band:
        column, row = unflatten(within, [across, down])
    else:
        first = g.let("band", within // (across * band) * band, down)
        is_even = down % band == 0
        height = band if is_even else g.let("height", minimum(down - first, band), band + 1)
        rest = g.let("rest", within % (across * band), across * band)
        column, row = rest // height, first + rest % height
    return g.let("batch", batch, batches), g.let("row", row, down), g.let("column", column, across)
