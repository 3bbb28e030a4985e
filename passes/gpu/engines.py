"""The two ways in which a workgroup multiplies tiles that are in shared memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ..codegen.writer import Value
from ..loops.index import ZERO, Index, IndexLike
from .emitter import GpuEmitter
from .lanes import WIDTH
from .tiles import Placed, Tile


@dataclass(frozen=True)
class Engine(ABC):
    """A thread's sums are vectors along n: one for each of its rows, and within that each of its columns."""

    rows: int
    columns: int
    kind: str  # The type that operands are multiplied in.

    @property
    def dtype(self) -> str:
        return "f64" if self.kind == "f64" else "f32"

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def slices(self) -> int:
        """How many sets of threads share out k, each with sums of its own."""
        return 1

    def own_slice(self, thread: Index) -> Index:
        return ZERO

    def zeros(self, g: GpuEmitter) -> list[Value]:
        count = len(self.own_rows(ZERO)) * len(self.own_columns(ZERO))
        return [g.constant(0, self.dtype, self.width)] * count

    def by_row(self, sums: Sequence[Value]) -> list[Sequence[Value]]:
        count = len(self.own_columns(ZERO))
        return [sums[first : first + count] for first in range(0, len(sums), count)]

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

    thread_rows: int
    thread_columns: int
    depth_slices: int = 1

    @property
    def slices(self) -> int:
        return self.depth_slices

    @property
    def threads(self) -> int:
        return self.thread_rows * self.thread_columns * self.slices

    @property
    def width(self) -> int:
        return WIDTH

    @property
    def word(self) -> str:
        return self.dtype

    @property
    def block(self) -> tuple[int, int]:
        return WIDTH * self.thread_rows, WIDTH * self.thread_columns

    def own_slice(self, thread: Index) -> Index:
        return thread // (self.thread_rows * self.thread_columns)

    def own_rows(self, thread: Index) -> list[Index]:
        first = thread // self.thread_columns % self.thread_rows * WIDTH
        return [
            first + (block + n)
            for block in range(0, self.rows, self.thread_rows * WIDTH)
            for n in range(WIDTH)
        ]

    def own_columns(self, thread: Index) -> list[Index]:
        first = thread % self.thread_columns * WIDTH
        return [first + block for block in range(0, self.columns, self.thread_columns * WIDTH)]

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

    warp_rows: int
    warp_columns: int

    @property
    def threads(self) -> int:
        return 32 * self.warp_rows * self.warp_columns

    @property
    def width(self) -> int:
        return 2

    @property
    def word(self) -> str:
        return "i32"

    @property
    def block(self) -> tuple[int, int]:
        return 16 * self.warp_rows, 16 * self.warp_columns

    def _row_blocks(self, thread: Index) -> list[Index]:
        first = thread // (32 * self.warp_columns) * 16
        return [first + block for block in range(0, self.rows, self.block[0])]

    def _column_blocks(self, thread: Index) -> list[Index]:
        first = thread // 32 % self.warp_columns * 16
        return [first + block for block in range(0, self.columns, self.block[1])]

    def own_rows(self, thread: Index) -> list[Index]:
        return [block + thread % 32 // 4 + half for block in self._row_blocks(thread) for half in (0, 8)]

    def own_columns(self, thread: Index) -> list[Index]:
        return [block + thread % 4 * 2 + half for block in self._column_blocks(thread) for half in (0, 8)]

    def tile(self, rows: int, depth: int, along_k: bool) -> Tile:
        if self.kind == "tf32":
            return Tile(rows, depth, "f32", along_k, padding=4 if along_k else 8)
        return Tile(rows, depth, self.kind, along_k)

    def _load(self, g: GpuEmitter, source: Placed, row: Index, k: int, rows_first: bool) -> list[Value]:
        """Four blocks of 8 rows by 4 words, in the order of the registers of A, or of two fragments of B."""
        tile = source.tile

        def corner(block: IndexLike) -> tuple[Index, IndexLike]:
            down, across = (block % 2, block // 2) if rows_first else (block // 2, block % 2)
            return row + down * 8, across * (4 * tile.per_word) + k

        def row_of(lane: Index) -> Index:
            return source.position(*corner(lane // 8)) + lane % 8 * tile.pitch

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
        for k in range(0, rhs.tile.depth, 8 * rhs.tile.per_word):
            if isinstance(lhs, Placed):
                left = [self._load(g, lhs, block, k, rows_first=True) for block in self._row_blocks(g.thread)]
            else:
                left = self._from_sums(g, lhs, k, rhs.tile.depth)
            loaded = [
                self._load(g, rhs, block, k, rows_first=False) for block in self._column_blocks(g.thread)
            ]
            right = [half for words in loaded for half in (words[:2], words[2:])]
            totals = g.multiply_fragments(self.kind, left, right, totals)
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
                g.pack_halves(g.elements(sums[first + half * count + k // 8 + across]), self.kind)
                for across in (0, 1)
                for half in (0, 1)
            ]
            for first in range(0, len(sums), 2 * count)
        ]
