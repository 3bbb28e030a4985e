"""The exact sums of one group for a register tile, by each family of instructions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from ...codegen.arithmetic import operation, reinterpret
from ...codegen.writer import Value
from ..emitter import CpuEmitter
from ..instructions import CpuInstruction
from ..intrinsics import as_vector_of, call
from ..tile import Tile
from .nodes import HALF, OFFSET, WORDS

Sums = list[list[Value]]  # For each row, a vector of i32 for each of the tile's.

_LOW, _HIGH, _SIGNS = 0x0F0F0F0F, 0xF0F0F0F0, 0x80808080
WORD_PAIRS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}


@dataclass(frozen=True)
class Group:
    """`block(row, word, count)` loads from a row's block, and `stored(vector, word)` from the weights."""

    e: CpuEmitter
    tile: Tile
    bits: int
    length: int  # Past it, the activations are zeros.
    has_headroom: bool
    block: Callable[[int, int, int | None], Value]
    stored: Callable[[int, int], Value]

    def sums(self) -> Sums:
        """Four-bit weights count sixteen times, which makes them bytes with the zero of any other."""
        return _ENGINES[engine_of(self.tile.instruction, self.bits, self.has_headroom)](self)

    def halves(self) -> Iterator["Group"]:
        """Of a group with binary scales and 8-bit weights, each as if it were a whole one."""
        return map(self._half, range(-(-self.length // HALF)))

    def _half(self, side: int) -> "Group":
        def block(row: int, word: int, count: int | None) -> Value:
            return self.block(row, word + side * (WORDS // 2 if word < WORDS else 2), count)

        def stored(vector: int, word: int) -> Value:
            return self.stored(vector, word + side * WORDS // 2)

        return replace(self, length=min(self.length - side * HALF, HALF), block=block, stored=stored)

    def spread(self, row: int, word: int) -> Value:
        return self.e.broadcast(reinterpret(self.e, self.block(row, word, None), "u32"), self.tile.lanes)

    def with_number(self, op: str, value: Value, number: int) -> Value:
        return operation(self.e, op, value, self.e.constant(number, value.dtype))

    def offsets(self) -> Sums:
        return [
            [reinterpret(self.e, self.spread(row, OFFSET), "i32")] * self.tile.vectors for row in self.rows
        ]

    def zeros(self, dtype: str, width: int) -> Sums:
        return [[self.e.constant(0, dtype, width)] * self.tile.vectors for _ in self.rows]

    @property
    def rows(self) -> range:
        return range(self.tile.rows)

    @property
    def stored_words(self) -> range:
        return range(-(-self.length // 8) * self.bits // 4)

    def words(self) -> Iterator[tuple[int, list[Value]]]:
        """For each word of the activations, the weights as unsigned bytes."""
        for word in self.stored_words:
            stored = [self.stored(vector, word) for vector in range(self.tile.vectors)]
            if self.bits == 8:
                yield word, stored
                continue
            yield 2 * word, [self.with_number("and", self.with_number("shl", w, 4), _HIGH) for w in stored]
            yield 2 * word + 1, [self.with_number("and", w, _HIGH) for w in stored]

    def dot(self, total: Value, left: Value, right: Value) -> Value:
        operands = (as_vector_of(self.e, each, "i8") for each in (left, right))
        return call(self.e, self.tile.instruction.intrinsic, total.dtype, total.width, total, *operands)


def engine_of(instruction: CpuInstruction, bits: int, has_headroom: bool) -> str:
    return "pairs" if instruction.engine == "nibbles" and bits == 8 and has_headroom else instruction.engine


def _unsigned_by_signed(g: Group) -> Sums:
    sums = g.offsets()
    for word, weights in g.words():
        for row in g.rows:
            left = g.spread(row, word)
            sums[row] = [g.dot(total, w, left) for total, w in zip(sums[row], weights, strict=True)]
    return sums


def _signed(g: Group) -> Sums:
    """Arm's sdot takes any one word of a register, so each row is loaded four words at a time."""
    sums, e, lanes = g.zeros("i32", g.tile.lanes), g.e, g.tile.lanes
    held: list[Value] = []
    for word, unsigned in g.words():
        weights = [g.with_number("xor", w, _SIGNS) for w in unsigned]
        held = held if word % lanes else [g.block(row, word, lanes) for row in g.rows]
        for row in g.rows:
            left = e.shuffle(held[row], held[row], [word % lanes] * lanes)
            sums[row] = [g.dot(total, w, left) for total, w in zip(sums[row], weights, strict=True)]
    return sums


def _matrices(g: Group) -> Sums:
    """Arm's usmmla takes eight steps of two columns and two rows, and holds the sums column by column."""
    e, words = g.e, g.words()
    pairs = [(row, min(row + 1, g.rows[-1])) for row in g.rows[::2]]
    offsets = g.offsets()
    sums = [[e.shuffle(offsets[a][0], offsets[b][0], (0, 4, 0, 4))] * (2 * g.tile.vectors) for a, b in pairs]
    for (word, firsts), (_, seconds) in zip(words, words, strict=True):
        halves = ((0, 4, 1, 5), (2, 6, 3, 7))
        weights = [e.shuffle(a, b, half) for a, b in zip(firsts, seconds, strict=True) for half in halves]
        for place, (a, b) in enumerate(pairs):
            left = e.shuffle(g.block(a, word, 2), g.block(b, word, 2), range(4))
            sums[place] = [g.dot(total, w, left) for total, w in zip(sums[place], weights, strict=True)]
    return [
        [
            e.shuffle(sums[row // 2][2 * v], sums[row // 2][2 * v + 1], range(row % 2, 8, 2))
            for v in range(g.tile.vectors)
        ]
        for row in g.rows
    ]


def _pairs(g: Group) -> Sums:
    """With headroom, pmaddubsw's sums of two are at most 255 * 128, which its 16 bits hold."""
    e, lanes, sums = g.e, g.tile.lanes, g.offsets()
    ones = e.constant(1, "i16", 2 * lanes)
    for word, weights in g.words():
        for row in g.rows:
            left, totals = as_vector_of(e, g.spread(row, word), "i8"), list(sums[row])
            for place, w in enumerate(weights):
                pairs = call(
                    e, g.tile.instruction.intrinsic, "i16", 2 * lanes, as_vector_of(e, w, "i8"), left
                )
                fours = call(e, WORD_PAIRS[lanes], "i32", lanes, pairs, ones)
                totals[place] = _kept_in_order(e, operation(e, "add", totals[place], fours))
            sums[row] = totals
    return sums


def _nibbles(g: Group) -> Sums:
    """pmaddubsw saturates on whole bytes. Of their halves, even a group's sums fit its 16 bits."""
    e, lanes, instruction = g.e, g.tile.lanes, g.tile.instruction
    planes = {factor: g.zeros("i16", 2 * lanes) for factor in ((1, 16) if g.bits == 8 else (16,))}

    def halves(stored: list[Value], is_high: int) -> list[Value]:
        shifted = (g.with_number("shr", w, 4) if is_high else w for w in stored)
        return [as_vector_of(e, g.with_number("and", w, _LOW), "i8") for w in shifted]

    def add(step: int, weights: dict[int, list[Value]]) -> None:
        for row in g.rows:
            left = as_vector_of(e, g.spread(row, step), "i8")
            for factor, place in product(weights, range(g.tile.vectors)):
                part = call(e, instruction.intrinsic, "i16", 2 * lanes, weights[factor][place], left)
                sums = planes[factor][row]
                sums[place] = _kept_in_order(e, operation(e, "add", sums[place], part))

    for word in g.stored_words:
        stored = [g.stored(vector, word) for vector in range(g.tile.vectors)]
        if g.bits == 8:
            add(word, {1: halves(stored, 0), 16: halves(stored, 1)})
        else:
            for is_high in (0, 1):
                add(2 * word + is_high, {16: halves(stored, is_high)})
    totals = g.offsets()
    for factor, sums in planes.items():
        factors = e.constant(factor, "i16", 2 * lanes)
        for row in g.rows:
            wide = [call(e, WORD_PAIRS[lanes], "i32", lanes, each, factors) for each in sums[row]]
            totals[row] = [operation(e, "add", a, b) for a, b in zip(totals[row], wide, strict=True)]
    return totals


def _kept_in_order(e: CpuEmitter, value: Value) -> Value:
    """LLVM would otherwise gather each chain of integer additions at its end, and spill all the terms."""
    text = f'llvm.inline_asm has_side_effects "", "=v,0" {value} : ({value.type}) -> {value.type}'
    return e.op(text, value.dtype, value.width)


def _plain(g: Group) -> Sums:
    """Each byte widened, for a processor with no such instruction."""
    e, sums = g.e, g.offsets()
    for word, weights in g.words():
        for shift in range(0, 32, 8):
            right = [
                reinterpret(e, g.with_number("and", g.with_number("shr", w, shift), 255), "i32")
                for w in weights
            ]
            for row in g.rows:
                raised = g.with_number("shl", reinterpret(e, g.block(row, word, None), "i32"), 24 - shift)
                left = g.with_number("shr", raised, 24)
                terms = (operation(e, "mul", left, each) for each in right)
                sums[row] = [operation(e, "add", a, b) for a, b in zip(sums[row], terms, strict=True)]
    return sums


_ENGINES: dict[str, Callable[[Group], Sums]] = {
    "vnni": _unsigned_by_signed,
    "sdot": _signed,
    "mmla": _matrices,
    "pairs": _pairs,
    "nibbles": _nibbles,
    "plain": _plain,
}
