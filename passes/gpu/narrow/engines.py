"""The ways to multiply groups of bytes: each sums a group exactly, and then adds it to f32 sums, scaled."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from ...codegen.writer import Value
from ...loops.expr import apply, cast
from ...loops.index import ZERO, Index, IndexLike
from ..cuda import CudaEmitter
from ..device import Device
from ..emitter import GpuEmitter
from ..instructions import GpuInstruction
from ..lanes import WIDTH
from ..shared import Shared
from ..words import dot_bytes
from .operands import WHOLE_BIAS, WORDS, Operands

_MOST_SUMS = 64
PADDING = 4


@dataclass(frozen=True)
class Stage:
    """`groups` of the depth in shared memory: a line of words for each row, and then the rows' scales."""

    memory: Shared
    start: Index
    rows: int
    groups: int

    @staticmethod
    def words(rows: int, groups: int) -> int:
        return rows * (groups * WORDS + PADDING) + -(-rows * groups // WIDTH) * WIDTH

    @property
    def pitch(self) -> int:
        return self.groups * WORDS + PADDING

    def position(self, row: IndexLike, group: IndexLike) -> Index:
        return self.start + row * self.pitch + group * WORDS

    def scale_position(self, row: IndexLike, group: IndexLike) -> Index:
        return self.start + self.rows * self.pitch + group * self.rows + row

    def scale(self, row: IndexLike, group: IndexLike) -> Value:
        return self.memory.load(self.scale_position(row, group), 1, "f32")


@dataclass(frozen=True)
class ByteEngine(ABC):
    """Sums `rows` by `columns` results, `groups` at a time. The other fields are those of an `Engine`."""

    instruction: GpuInstruction
    rows: int
    columns: int
    groups: int
    down: int
    across: int
    slices: int

    dtype, width = "f32", WIDTH

    @property
    @abstractmethod
    def team(self) -> int:
        """The threads that issue one instruction."""

    @property
    @abstractmethod
    def block(self) -> tuple[int, int]: ...

    @property
    def threads(self) -> int:
        return self.team * self.down * self.across * self.slices

    @property
    def stage_words(self) -> int:
        return Stage.words(self.rows, self.groups)

    def objections(self, device: Device) -> Iterator[str]:
        if self.rows % self.block[0] or self.columns % self.block[1]:
            yield f"a tile must be whole blocks of {self.block[0]} by {self.block[1]}"
        if self.groups % self.slices:
            yield "each slice must have as many groups"
        if self.rows * self.columns * self.slices > _MOST_SUMS * self.threads:
            yield f"a thread can hold at most {_MOST_SUMS} sums"

    def own_slice(self, thread: Index) -> Index:
        return thread // (self.team * self.down * self.across)

    def own_groups(self, thread: Index) -> list[Index]:
        return [self.own_slice(thread) + first for first in range(0, self.groups, self.slices)]

    @abstractmethod
    def own_rows(self, thread: Index) -> list[Index]: ...

    @abstractmethod
    def own_columns(self, thread: Index) -> list[Index]: ...

    def by_row(self, sums: Sequence[Value]) -> list[Sequence[Value]]:
        count = len(self.own_columns(ZERO))
        return [sums[first : first + count] for first in range(0, len(sums), count)]

    def zeros(self, g: GpuEmitter) -> list[Value]:
        return [g.constant(0, "f32", WIDTH)] * (len(self.own_rows(ZERO)) * len(self.own_columns(ZERO)))

    def spill(self, g: GpuEmitter, memory: Shared, position: Index, pitch: int, held: Value) -> None:
        memory.store(position, held)

    def word_order(self, bits: int) -> Sequence[int]:
        """In which a group of activations lies in shared memory."""
        return range(WORDS)

    @abstractmethod
    def fetch(self, g: GpuEmitter, operands: Operands, column: Index, group: Index) -> list[Value]:
        """Loads this thread's share of the weights of the tile that starts there."""

    def place(self, g: GpuEmitter, operands: Operands, stage: Stage, fetched: list[Value]) -> list[Value]:
        """Returns what of them waits in registers until it is multiplied."""
        return fetched

    @abstractmethod
    def multiply(
        self, g: GpuEmitter, operands: Operands, stage: Stage, weights: list[Value], sums: list[Value]
    ) -> list[Value]: ...


class DotEngine(ByteEngine):
    """Each thread takes dot products of four bytes, with four columns that it loads for itself."""

    @property
    def team(self) -> int:
        return 1

    @property
    def block(self) -> tuple[int, int]:
        return self.down, WIDTH * self.across

    def objections(self, device: Device) -> Iterator[str]:
        yield from super().objections(device)
        if self.columns != self.block[1]:
            yield f"each thread across the tile takes {WIDTH} columns"

    def own_rows(self, thread: Index) -> list[Index]:
        return [thread // self.across % self.down + first for first in range(0, self.rows, self.down)]

    def own_columns(self, thread: Index) -> list[Index]:
        return [thread % self.across * WIDTH]

    def fetch(self, g: GpuEmitter, operands: Operands, column: Index, group: Index) -> list[Value]:
        column, fetched = column + self.own_columns(g.thread)[0], []
        for own in self.own_groups(g.thread):
            fetched += [operands.weights(column, group + own, word) for word in range(operands.bits)]
            fetched += [operands.weight_scales(column, group + own)] if operands.has_group_scales else []
        return fetched

    def multiply(
        self, g: GpuEmitter, operands: Operands, stage: Stage, weights: list[Value], sums: list[Value]
    ) -> list[Value]:
        sums, waiting = list(sums), iter(weights)
        for group in self.own_groups(g.thread):
            stored = [next(waiting) for _ in range(operands.bits)]
            right = [g.elements(words) for each in stored for words in operands.signed(each)]
            scales = next(waiting) if operands.has_group_scales else None
            for number, row in enumerate(self.own_rows(g.thread)):
                halves = (stage.memory.load(stage.position(row, group) + at, WIDTH) for at in (0, WIDTH))
                totals = [g.constant(0, "i32")] * WIDTH
                for a, words in zip((a for half in halves for a in g.elements(half)), right, strict=True):
                    totals = [dot_bytes(g, a, b, total) for b, total in zip(words, totals, strict=True)]
                part = cast(g.wrap(g.from_elements(totals)), "f32")
                part = part if scales is None else part * g.wrap(scales)
                sums[number] = g.value(
                    apply("fma", part, g.wrap(stage.scale(row, group)), g.wrap(sums[number]))
                )
        return sums


class MatrixEngine(ByteEngine):
    """Several threads need each scale of the weights, so those follow the activations in shared memory."""

    @property
    def stage_words(self) -> int:
        return super().stage_words + self.groups * self.columns

    def column_scale_position(self, stage: Stage, column: Index, group: Index) -> Index:
        return stage.start + Stage.words(self.rows, self.groups) + group * self.columns + column

    def shares(self, g: GpuEmitter, per_group: int) -> Iterator[tuple[Index, Index, Index]]:
        """This thread's runs of columns, each with a group and a number in it. Spare threads repeat one."""
        runs = self.columns // WIDTH
        count = runs * self.groups * per_group
        for first in range(0, count, g.threads):
            share = (g.thread + first) % count
            yield share // per_group % runs * WIDTH, share // per_group // runs, share % per_group

    def fetch_scales(self, g: GpuEmitter, operands: Operands, column: Index, group: Index) -> list[Value]:
        shares = self.shares(g, 1) if operands.has_group_scales else ()
        return [operands.weight_scales(column + n, group + k) for n, k, _ in shares]

    def place_scales(self, g: GpuEmitter, stage: Stage, fetched: Iterable[Value]) -> None:
        for (column, group, _), scales in zip(self.shares(g, 1), fetched, strict=False):
            stage.memory.store(self.column_scale_position(stage, column, group), scales)


class ByteMmaEngine(MatrixEngine):
    """Each warp takes 32 columns on the tensor cores, and loads their weights straight into its fragments.

    A lane's four neighbouring columns are one column of each of four fragments, so its sums lie side by side.
    """

    @property
    def team(self) -> int:
        return 32

    @property
    def block(self) -> tuple[int, int]:
        return 16 * self.down, 32 * self.across

    def objections(self, device: Device) -> Iterator[str]:
        yield from super().objections(device)
        if self.columns != self.block[1]:
            yield "each warp across the tile takes 32 columns"

    def _row_blocks(self, thread: Index) -> list[Index]:
        first = thread // (32 * self.across) % self.down * 16
        return [first + block for block in range(0, self.rows, self.block[0])]

    def own_rows(self, thread: Index) -> list[Index]:
        return [block + thread % 32 // 4 + half for block in self._row_blocks(thread) for half in (0, 8)]

    def own_columns(self, thread: Index) -> list[Index]:
        return [thread // 32 % self.across * 32 + thread % 4 * 8 + half for half in (0, WIDTH)]

    def word_order(self, bits: int) -> Sequence[int]:
        """A lane multiplies words n and n + 4, and a word of 4-bit weights holds 2n and 2n + 1."""
        return range(WORDS) if bits == 8 else [*range(0, WORDS, 2), *range(1, WORDS, 2)]

    def fetch(self, g: GpuEmitter, operands: Operands, column: Index, group: Index) -> list[Value]:
        loaded, fetched = column + g.thread // 32 % self.across * 32 + g.thread % 32 // 4 * WIDTH, []
        for own in self.own_groups(g.thread):
            words = range(0, operands.bits, 4)
            fetched += [operands.weights(loaded, group + own, g.thread % 4 + word) for word in words]
        return fetched + self.fetch_scales(g, operands, column, group)

    def place(self, g: GpuEmitter, operands: Operands, stage: Stage, fetched: list[Value]) -> list[Value]:
        count = len(self.own_groups(ZERO)) * operands.bits // 4
        self.place_scales(g, stage, fetched[count:])
        return fetched[:count]

    def multiply(
        self, g: GpuEmitter, operands: Operands, stage: Stage, weights: list[Value], sums: list[Value]
    ) -> list[Value]:
        assert isinstance(g, CudaEmitter)
        sums, waiting, rows = list(sums), iter(weights), self.own_rows(g.thread)
        for group in self.own_groups(g.thread):
            stored = [next(waiting) for _ in range(operands.bits // 4)]
            right = list(zip(*(g.elements(w) for each in stored for w in operands.signed(each)), strict=True))
            scaled = self.own_columns(g.thread) if operands.has_group_scales else []
            places = [self.column_scale_position(stage, column, group) for column in scaled]
            scales = [g.wrap(stage.memory.load(place, WIDTH, "f32")) for place in places]
            for number, block in enumerate(self._row_blocks(g.thread)):
                left = self._fragment(g, stage, block, group)
                totals = [self._biased_product(g, left, fragment) for fragment in right]
                factors = [stage.scale(row, group) for row in rows[2 * number : 2 * number + 2]]
                for register, (lower, later) in enumerate(product((0, 1), repeat=2)):
                    biased = g.wrap(g.from_elements([g.bits_as(each[register], "f32") for each in totals]))
                    if scales and operands.has_half_scales:
                        # The bias times a half is exact, so the one rounding is that of the sum times it.
                        part = apply("fma", biased, scales[later], scales[later] * -WHOLE_BIAS)
                    else:
                        part = (biased - WHOLE_BIAS) * scales[later] if scales else biased - WHOLE_BIAS
                    place = 4 * number + register
                    sums[place] = self._added(g, sums[place], g.value(part), factors[lower])
        return sums

    def _added(self, g: CudaEmitter, sums: Value, parts: Value, factor: Value) -> Value:
        """Written as PTX, or LLVM would put off all of these until the last product, and spill."""
        pairs = zip(g.elements(parts), g.elements(sums), strict=True)
        return g.from_elements(
            [g.ptx("fma.rn.f32 $0, $1, $2, $3", [factor, *pair], ["f32"])[0] for pair in pairs]
        )

    def _fragment(self, g: GpuEmitter, stage: Stage, row: Index, group: Index) -> list[Value]:
        return g.load_matrices(
            stage.memory,
            lambda lane: stage.position(row + lane % 16, group) + lane // 16 * 4,
            transposed=False,
        )

    def _biased_product(self, g: CudaEmitter, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        """The bits of the sums as floats, plus WHOLE_BIAS: converting them would take four times as long."""
        bias = g.constant(int.from_bytes(struct.pack(">f", WHOLE_BIAS)), "i32")

        def mma(*groups: Sequence[Value]) -> list[Value]:
            numbers = iter(range(16))
            listed = (
                "{" + ", ".join(f"${next(numbers)}" for _ in each) + "}" for each in (groups[2], *groups)
            )
            text = "mma.sync.aligned.m{}n{}k{}.row.col.s32.s8.s8.s32 ".format(*self.instruction.shape)
            return g.ptx(
                text + ", ".join(listed), [x for each in groups for x in each], ["i32"] * len(groups[2])
            )

        if self.instruction.shape[0] == 16:
            return mma(a, b, [bias] * 4)
        return [x for half in (0, 1) for x in mma([a[half + 2]], b[1:], mma([a[half]], b[:1], [bias] * 2))]
