"""Tiles of a product's operands, and how they get from global to shared memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.domain import split_loops, step_size
from ..loops.expr import TRUE, Expr, Rewriter, const, guarded, nonneg, substitute
from ..loops.index import ZERO, Index, IndexLike, Var, as_index, total
from ..schedule.layout import main_addresses
from .device import Device
from .emitter import GpuEmitter
from .lanes import WIDTH, Lane, aligned_start, without_lanes
from .shared import Shared
from .words import load_words


@dataclass(frozen=True)
class Tile:
    """`rows` of m or n by `depth` of k. Positions count words, each of which holds two halves."""

    rows: int
    depth: int
    dtype: str
    along_k: bool  # Which axis is contiguous.
    # Words at the end of each line, which move the next line to other banks. With none, it is swizzled.
    padding: int = 4

    @property
    def per_word(self) -> int:
        return 2 if dtypes.is_half(self.dtype) else 1

    @property
    def pitch(self) -> int:
        return (self.depth if self.along_k else self.rows) // self.per_word + self.padding

    @property
    def words(self) -> int:
        return self.pitch * (self.rows if self.along_k else self.depth)

    def position(self, row: IndexLike, k: IndexLike) -> Index:
        line, element = (row, k) if self.along_k else (k, row)
        word = as_index(element) // self.per_word
        return as_index(line) * self.pitch + (word if self.padding else self._swizzled(as_index(line), word))

    def _swizzled(self, line: Index, word: Index) -> Index:
        """Xors the number of a 16-byte piece with its line's, so that eight lines fill the banks.

        Written bit by bit, all that is constant folds away into the offset of an access.
        """
        pieces = math.gcd(self.pitch // 4, 8)
        piece, key = word // 4, line // (8 // pieces)
        low = total((piece // bit + key // bit) % 2 * bit for bit in (1, 2, 4) if bit < pieces)
        return (piece // pieces * pieces + low) * 4 + word % 4


@dataclass(frozen=True)
class Placed:
    """A tile at its place in shared memory."""

    tile: Tile
    memory: Shared
    start: Index

    def position(self, row: IndexLike, k: IndexLike) -> Index:
        return self.start + self.tile.position(row, k)

    def put(self, g: GpuEmitter, row: Index, k: Index, vector: Value, along_k: bool) -> None:
        """Stores a vector that runs along k or along the rows."""
        elements = g.elements(vector)
        if self.tile.per_word == 2:
            words = [g.pack_halves(elements[n : n + 2], self.tile.dtype) for n in range(0, len(elements), 2)]
            vector = g.from_elements(words)
        if along_k == self.tile.along_k:
            self.memory.store(self.position(row, k), vector)
            return
        assert self.tile.per_word == 1
        for step, element in enumerate(elements):
            self.memory.store(self.position(*((row, k + step) if along_k else (row + step, k))), element)


@dataclass(frozen=True)
class Operand:
    """One side of a product, as a function of `row` (its m or n) and `k`."""

    value: Expr
    row: Var
    k: Var

    @cached_property
    def along_k(self) -> bool:
        """Whether memory is more nearly contiguous along k than along the rows."""
        for address in main_addresses(self.value.loads)[:1]:
            by_k, by_row = (_least_step(address, loop) for loop in (self.k, self.row))
            return by_k <= by_row
        return True

    def at(self, row: Index, k: Index) -> Expr:
        """Zero beyond the edges."""
        inside = nonneg(self.row.extent - 1 - row) & nonneg(self.k.extent - 1 - k)
        return guarded(inside, substitute(self.value, {self.row: row, self.k: k}), const(0, self.value.dtype))

    def is_plain(self, dtype: str) -> bool:
        """Whether whole runs of 16 bytes can be copied as they are."""
        lane = Lane(16 // dtypes.SIZES[dtype])
        run = Var("run", 2**20).index * lane.width + lane.index
        value = self.at(self.row.index, run) if self.along_k else self.at(run, self.k.index)
        return _as_copy(value, lane, dtype) is not None

    def is_copied(self, tile: Tile, device: Device) -> bool:
        fits = device.async_copy and tile.along_k == self.along_k and tile.dtype != "f64"
        return fits and self.is_plain(tile.dtype)

    def fetch(self, g: GpuEmitter, target: Placed, first_row: Index, first_k: Index) -> Callable[[], None]:
        """Starts to load a tile, and returns what finishes the job. Work in between hides the wait."""
        tile = target.tile
        is_copied = self.is_copied(tile, g.device)
        # Halves that need no conversion pass through registers as words.
        is_moved = not is_copied and tile.per_word == 2 and self.is_plain(tile.dtype)
        width = 16 // dtypes.SIZES[tile.dtype] if is_copied or is_moved else WIDTH
        runs_in_line, runs = (
            (tile.depth if self.along_k else tile.rows) // width,
            tile.rows * tile.depth // width,
        )

        def place(line: Index, element: Index) -> tuple[Index, Index]:
            return (line, element) if self.along_k else (element, line)

        def value(line: Index, element: Index) -> Expr:
            row, k = place(line, element)
            return self.at(first_row + row, first_k + k)

        loaded, moved = [], []
        for first in range(0, runs, g.threads):
            # Spare threads repeat a run, which is cheaper than a branch.
            run = (g.thread + first) % runs
            line, element = run // runs_in_line, run % runs_in_line * width
            if (is_copied or is_moved) and (
                copy := _as_copy(value(line, element + Lane(width).index), Lane(width), tile.dtype)
            ):
                active = None if copy[1] is TRUE else g.value(copy[1])
                position = target.position(*place(line, element))
                if is_copied:
                    g.copy_async(target.memory, position, copy[0], active)
                else:
                    moved.append((position, load_words(g, copy[0].buffer, copy[0].address, active)))
                continue
            for start in (element + step for step in range(0, width, WIDTH)):
                vector = g.broadcast(g.value(value(line, start + g.lane(WIDTH))), WIDTH)
                loaded.append((*place(line, start), vector))

        def finish() -> None:
            for position, words in moved:
                target.memory.store(position, words)
            for row, k, vector in loaded:
                target.put(g, row, k, vector, self.along_k)

        return finish


def _least_step(address: Index, loop: Var) -> int:
    loops, split = split_loops([loop], [address])
    return (step_size(Rewriter(split).index(address), loops[-1]) if loops else 0) or 2**30


def _as_copy(value: Expr, lane: Lane, dtype: str) -> tuple[Expr, Expr] | None:
    """The load of the first lane, and the test that says whether all lanes are loaded or all are zero."""
    test = TRUE
    while value.op == "guarded" and value.args[2] is const(0, value.dtype):
        test, value = test & without_lanes(value.args[0]), value.args[1]
    if value.op != "load" or value.buffer.dtype != dtype or lane in test.variables:
        return None
    # An index that is read from memory would be read outside the guard.
    if value.children or test.loads or aligned_start(value.address, lane) is None:
        return None
    return substitute(value, {lane: ZERO}), test
