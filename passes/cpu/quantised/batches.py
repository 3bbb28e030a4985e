"""Rounds a few lines of activations to 8 bits.

Reducing across the lanes of each group would take longer than all the rest. So groups go in batches of one
for each lane, whose maxima and sums are found together, and a batch may span several lines.

Where the machine needs headroom, the sum of each pair of neighbours counts towards the group's largest value.
Once both are rounded, that sum is at most 127 + 1.
"""

from collections.abc import Sequence
from functools import partial, reduce

from ...._base.encodings import GROUP, zero_of
from ...codegen.arithmetic import convert, operation, reinterpret
from ...codegen.writer import Value
from ...loops.domain import extents_of, indices_of, volume
from ...loops.expr import Expr, Rewriter, apply, bitcast, guarded, load, nonneg
from ...loops.index import Index, IndexLike, Var, ceil_div, flatten
from ...loops.nodes import Store
from ...loops.quantised import magnitude, scale_and_inverse
from ..emitter import CpuEmitter
from ..intrinsics import as_vector_of
from ..packing import runs_along
from .nodes import OFFSET, SCALE, WORDS

# Adding this to a whole number leaves it in the low bits of the sum. The addition would round too, but LLVM
# fuses it with the product before it, and ties would then differ between processors.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# The groups that are held in scratch memory at once, which then stays in the level-1 cache.
MOST_GROUPS = 64


class Batches:
    """For at most `MOST_GROUPS` groups."""

    parts = 1  # Of a group, each with its own scale.

    def __init__(self, e: CpuEmitter, line: Var, depth: Var, store: Store) -> None:
        self._e, self._line, self._depth, self._store, self._lanes = e, line, depth, store, e.machine.lanes
        self._group = e.variable("group", ceil_div(depth.extent, GROUP))
        self._loops = [line, self._group]
        self._number = flatten(indices_of(self._loops), extents_of(self._loops))
        self._address = Rewriter({depth: self._group.index * GROUP}).index(store.address)
        self._is_in_memory = (
            store.value.op == "load" and runs_along(store.value, depth) and depth.extent % GROUP == 0
        )
        self._values = e.scratch(MOST_GROUPS * GROUP, "f32")
        self._vectors = e.scratch(MOST_GROUPS * self._lanes, "i32")  # One for each group, to be reduced.
        self._scales, self._inverses, self._offsets = (
            [e.scratch(MOST_GROUPS, "f32") for _ in range(self.parts)] for _ in range(3)
        )

    def emit(self) -> None:
        e, depth = self._e, self._depth.extent
        batch = e.variable("batch", ceil_div(volume(self._loops), self._lanes))
        with e.nest([self._line]):
            e.fold(self._group, [], partial(self._gather, GROUP), 0, depth // GROUP)
            if depth % GROUP != 0:
                e.fold(self._group, [], partial(self._gather, depth % GROUP), depth // GROUP)
        with e.nest([batch]), e.vector(self._lanes) as lane:
            scaling = self._scaling(e.wrap(self._reduced("max", batch, lane)))
            for part, (scale, inverse) in enumerate(scaling):
                e.store(self._scales[part], batch.index * self._lanes + lane, e.value(scale))
                e.store(self._inverses[part], batch.index * self._lanes + lane, e.value(inverse))
        with e.nest(self._loops):
            self._round()
        with e.nest([batch]), e.vector(self._lanes) as lane:
            place = batch.index * self._lanes + lane
            for part, start in enumerate(self._starts(e.wrap(self._reduced("add", batch, lane)), place)):
                e.store(self._offsets[part], place, reinterpret(e, e.value(start), "f32"))
        with e.nest(self._loops):
            for part, sources in enumerate(zip(self._scales, self._offsets, strict=True)):
                for word, source in zip((SCALE, OFFSET), sources, strict=True):
                    e.store(self._store.buffer, self._address + word + 2 * part, e.load(source, self._number))

    def _scaling(self, largest: Expr) -> list[tuple[Expr, Expr]]:
        """For each part, the word that stands for its scale, and the inverse of the scale."""
        return [scale_and_inverse(self._store.value, largest)]

    def _starts(self, total: Expr, place: Index) -> list[Expr]:
        """For each part, what its products are added to."""
        return [(total - GROUP * ROUNDER_BITS) * -zero_of(8)]

    def _merged(self, reduction: str, vectors: Sequence[Value]) -> Value:
        """One vector for the whole group, whose lanes are yet to be reduced."""
        return reduce(partial(self._combined, reduction), vectors)

    def _combined(self, reduction: str, a: Value, b: Value) -> Value:
        return operation(self._e, reduction, a, b)

    def _gather(self, count: IndexLike, _: list[Value]) -> list[Value]:
        """Computes the first `count` values of a group, and zeros after them."""
        e, values = self._e, []
        with e.vector(self._lanes) as lane:
            for start in range(0, GROUP, self._lanes):
                placed = Rewriter({self._depth: self._group.index * GROUP + start + lane})(self._store.value)
                value = e.broadcast(
                    e.value(guarded(nonneg(count - 1 - start - lane), placed, 0)), self._lanes
                )
                if not self._is_in_memory:
                    e.store(self._values, self._number * GROUP + start + lane, value)
                values.append(value)
            if e.machine.needs_headroom:
                values += self._in_pairs("add", values)
            self._keep("max", [e.value(magnitude(e.wrap(value))) for value in values], lane)
        return []

    def _keep(self, reduction: str, vectors: Sequence[Value], lane: Index) -> None:
        self._e.store(self._vectors, self._number * self._lanes + lane, self._merged(reduction, vectors))

    def _gathered(self, step: Index) -> Expr:
        if self._is_in_memory:
            return Rewriter({self._depth: self._group.index * GROUP + step})(self._store.value)
        return load(self._values, [self._number * GROUP + step])

    def _round(self) -> None:
        e, inverses = self._e, [load(each, [self._number]) for each in self._inverses]
        with e.vector(self._lanes) as lane:
            values = [
                self._whole(self._gathered(start + lane), inverses[start * self.parts // GROUP])
                for start in range(0, GROUP, self._lanes)
            ]
            parts = [e.value(bitcast(value, "i32")) for value in values]
            self._keep("add", parts, lane)
        with e.vector(WORDS) as word:
            e.store(self._store.buffer, self._address + word, as_vector_of(e, self._low_bytes(parts), "f32"))

    def _whole(self, value: Expr, inverse: Expr) -> Expr:
        """The rounded value plus `ROUNDER`."""
        return apply("round", value * inverse) + ROUNDER

    def _low_bytes(self, parts: list[Value]) -> Value:
        e = self._e
        while len(parts) > 1:
            width = 2 * GROUP // len(parts)
            parts = [e.shuffle(a, b, range(width)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return convert(e, parts[0], "i8")

    def _reduced(self, reduction: str, batch: Var, lane: Index) -> Value:
        """Lane i is the reduction of the batch's vector i. Lanes past the last group hold anything."""
        e, lanes = self._e, self._lanes
        vectors = [e.load(self._vectors, (batch.index * lanes + n) * lanes + lane) for n in range(lanes)]
        while len(vectors) > 1:
            vectors = self._in_pairs(reduction, vectors, len(vectors))
        return vectors[0]

    def _in_pairs(self, reduction: str, vectors: Sequence[Value], count: int = GROUP) -> list[Value]:
        """Half as many vectors. By default, each lane is the reduction of two that were neighbours."""
        e, halves = self._e, _halves(self._lanes, count)
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        return [self._combined(reduction, *(e.shuffle(a, b, half) for half in halves)) for a, b in pairs]


def _halves(lanes: int, count: int) -> list[list[int]]:
    """The even and the odd of two vectors' lanes: inside each four while that serves, and then of fours."""
    if count > lanes // 4:
        return [
            [s + n + side for s in range(0, lanes, 4) for n in (0, 2, lanes, lanes + 2)] for side in (0, 1)
        ]
    return [[s + n for s in range(4 * side, 2 * lanes, 8) for n in range(4)] for side in (0, 1)]
