"""The two ways in which a workgroup multiplies tiles that are in shared memory."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..codegen.writer import Value
from ..loops.index import ZERO, Index, IndexLike
from .device import Device
from .emitter import GpuEmitter
from .instructions import GpuInstruction
from .lanes import WIDTH
from .shared import Shared
from .tiles import Placed, Tile

# Half of the registers that a thread can have.
_MOST_SUMS = 128


@dataclass(frozen=True)
class Engine(ABC):
    """A thread's sums are vectors along n: one for each of its rows, and within that each of its columns."""

    instruction: GpuInstruction
    rows: int
    columns: int
    # Of whatever issues the instruction: threads or warps.
    down: int
    across: int
    slices: int = 1  # How many sets of those share out k, each with sums of its own.

    @property
    def dtype(self) -> str:
        return self.instruction.accumulator

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    def own_slice(self, thread: Index) -> Index:
        return ZERO

    def zeros(self, g: GpuEmitter) -> list[Value]:
        count = len(self.own_rows(ZERO)) * len(self.own_columns(ZERO))
        return [g.constant(0, self.dtype, self.width)] * count

    def by_row(self, sums: Sequence[Value]) -> list[Sequence[Value]]:
        count = len(self.own_columns(ZERO))
        return [sums[first : first + count] for first in range(0, len(sums), count)]

    def spill(self, g: GpuEmitter, memory: Shared, position: Index, pitch: int, held: Value) -> None:
        """Stores one of the sums in shared memory whose rows are `pitch` apart."""
        memory.store(position, held)

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def word(self) -> str:
        """The element type of the shared memory that tiles lie in."""

    @property
    @abstractmethod
    def block(self) -> tuple[int, int]:
        """The rows and columns after which the pattern of who holds which sum repeats."""

    @property
    @abstractmethod
    def depth_unit(self) -> int:
        """What the depth of a tile must be a multiple of."""

    def objections(self, device: Device) -> Iterator[str]:
        if self.rows % self.block[0] or self.columns % self.block[1]:
            yield f"a tile must be whole blocks of {self.block[0]} by {self.block[1]}"
        if self.sums_per_thread > _MOST_SUMS:
            yield f"a thread can hold at most {_MOST_SUMS} sums"

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns * self.slices // self.threads

    @abstractmethod
    def own_rows(self, thread: Index) -> list[Index]: ...

    @abstractmethod
    def own_columns(self, thread: Index) -> list[Index]: ...

    @abstractmethod
    def tile(self, rows: int, depth: int, along_k: bool) -> Tile:
        """The layout for an operand, given the axis that is contiguous in global memory."""

    @abstractmethod
    def multiply(self, g: GpuEmitter, lhs: Placed, rhs: Placed, sums: list[Value]) -> list[Value]: ...


@dataclass(frozen=True)
class FmaEngine(Engine):
    """Each thread sums outer products in blocks of 4 x 4, spaced so that a subgroup reads whole lines."""

    @property
    def threads(self) -> int:
        return self.down * self.across * self.slices

    @property
    def width(self) -> int:
        return WIDTH

    @property
    def word(self) -> str:
        return self.dtype

    @property
    def block(self) -> tuple[int, int]:
        return WIDTH * self.down, WIDTH * self.across

    @property
    def depth_unit(self) -> int:
        return math.lcm(WIDTH, self.slices)

    def objections(self, device: Device) -> Iterator[str]:
        yield from super().objections(device)
        if self.sums_per_thread > device.unrolled_fmas:
            yield f"a thread can hold at most {device.unrolled_fmas} sums"

    def own_slice(self, thread: Index) -> Index:
        return thread // (self.down * self.across)

    def own_rows(self, thread: Index) -> list[Index]:
        first = thread // self.across % self.down * WIDTH
        return [first + (block + n) for block in range(0, self.rows, self.down * WIDTH) for n in range(WIDTH)]

    def own_columns(self, thread: Index) -> list[Index]:
        first = thread % self.across * WIDTH
        return [first + block for block in range(0, self.columns, self.across * WIDTH)]

    def tile(self, rows: int, depth: int, along_k: bool) -> Tile:
        return Tile(rows, depth, self.dtype, along_k=False)

    def multiply(self, g: GpuEmitter, lhs: Placed, rhs: Placed, sums: list[Value]) -> list[Value]:
        depth = lhs.tile.depth // self.slices
        unrolled = max(
            n for n in (1, 2, 4, 8, 16) if depth % n == 0 and n * len(sums) * WIDTH <= g.device.unrolled_fmas
        )
        stretch = g.variable("stretch", depth // unrolled)

        def body(sums: list[Value]) -> list[Value]:
            first = self.own_slice(g.thread) * depth + stretch.index * unrolled
            lefts = [lhs.position(row, first) for row in self.own_rows(g.thread)[::WIDTH]]
            rights = [rhs.position(column, first) for column in self.own_columns(g.thread)]
            for k in range(unrolled):
                left = [
                    x for at in lefts for x in g.elements(lhs.memory.load(at + k * lhs.tile.pitch, WIDTH))
                ]
                right = [rhs.memory.load(at + k * rhs.tile.pitch, WIDTH) for at in rights]
                pairs = [(g.broadcast(x, WIDTH), y) for x in left for y in right]
                sums = [g.native("fma", [*pair, total]) for pair, total in zip(pairs, sums, strict=True)]
            return sums

        return g.fold(stretch, sums, body)


@dataclass(frozen=True)
class MmaEngine(Engine):
    """Each warp of 32 threads multiplies 16 x 8 fragments on the tensor cores, eight words deep."""

    @property
    def threads(self) -> int:
        return 32 * self.down * self.across

    @property
    def width(self) -> int:
        return 2

    @property
    def word(self) -> str:
        return "i32"

    @property
    def block(self) -> tuple[int, int]:
        return 16 * self.down, 16 * self.across

    @property
    def depth_unit(self) -> int:
        return 8 * self.instruction.packing

    def objections(self, device: Device) -> Iterator[str]:
        if self.slices != 1:
            yield "warps cannot share out k, so slices must be 1"
        yield from super().objections(device)

    def _row_blocks(self, thread: Index) -> list[Index]:
        first = thread // (32 * self.across) * 16
        return [first + block for block in range(0, self.rows, self.block[0])]

    def _column_blocks(self, thread: Index) -> list[Index]:
        first = thread // 32 % self.across * 16
        return [first + block for block in range(0, self.columns, self.block[1])]

    def own_rows(self, thread: Index) -> list[Index]:
        return [block + thread % 32 // 4 + half for block in self._row_blocks(thread) for half in (0, 8)]

    def own_columns(self, thread: Index) -> list[Index]:
        return [block + thread % 4 * 2 + half for block in self._column_blocks(thread) for half in (0, 8)]

    def tile(self, rows: int, depth: int, along_k: bool) -> Tile:
        if self.instruction.operand == "tf32":
            return Tile(rows, depth, "f32", along_k, padding=0 if along_k else 8)
        return Tile(rows, depth, self.instruction.operand, along_k, padding=0)

    def _load(self, g: GpuEmitter, source: Placed, row: Index, k: int, rows_first: bool) -> list[Value]:
        """Four blocks of 8 rows by 4 words, in the order of the registers of A, or of two fragments of B."""
        tile = source.tile

        def corner(block: IndexLike) -> tuple[Index, IndexLike]:
            down, across = (block % 2, block // 2) if rows_first else (block // 2, block % 2)
            return row + down * 8, across * (4 * tile.per_word) + k

        def row_of(lane: Index) -> Index:
            first_row, first_k = corner(lane // 8)
            down, along = (lane % 8, 0) if tile.along_k else (0, lane % 8)
            return source.position(first_row + down, first_k + along)

        if tile.along_k or tile.per_word == 2:
            return g.load_matrices(source.memory, row_of, transposed=not tile.along_k)
        # ldmatrix transposes only 16-bit elements.
        own = g.thread % 32 // 4 + g.thread % 4 * tile.pitch
        return [source.memory.load(source.position(*corner(block)) + own) for block in range(4)]

    def multiply(
        self, g: GpuEmitter, lhs: Placed | Sequence[Value], rhs: Placed, sums: list[Value]
    ) -> list[Value]:
        """`lhs` may be the sums of another product with the same rows, which then stay in registers."""
        rows = [[g.elements(vector) for vector in row] for row in self.by_row(sums)]
        pairs = zip(rows[::2], rows[1::2], strict=True)
        totals = [
            x
            for upper, lower in pairs
            for pair in zip(upper, lower, strict=True)
            for half in pair
            for x in half
        ]
        for k in range(0, rhs.tile.depth, self.depth_unit):
            if isinstance(lhs, Placed):
                left = [self._load(g, lhs, block, k, rows_first=True) for block in self._row_blocks(g.thread)]
            else:
                left = self._from_sums(g, lhs, k, rhs.tile.depth)
            loaded = [
                self._load(g, rhs, block, k, rows_first=False) for block in self._column_blocks(g.thread)
            ]
            right = [half for words in loaded for half in (words[:2], words[2:])]
            totals = g.multiply_fragments(self.instruction, left, right, totals)
        count = len(rows[0])
        starts = [
            (row // 2 * count + column) * 4 + row % 2 * 2
            for row in range(len(rows))
            for column in range(count)
        ]
        return [g.from_elements(totals[start : start + 2]) for start in starts]

    def _from_sums(self, g: GpuEmitter, sums: Sequence[Value], k: int, depth: int) -> list[list[Value]]:
        """Two neighbouring fragments of C hold exactly the elements of one fragment of A."""
        count = depth // 8
        return [
            [
                g.pack_halves(
                    g.elements(sums[first + half * count + k // 8 + across]), self.instruction.operand
                )
                for across in (0, 1)
                for half in (0, 1)
            ]
            for first in range(0, len(sums), 2 * count)
        ]
