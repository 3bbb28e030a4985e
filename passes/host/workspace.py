"""Places a call's temporaries in one block of memory, reusing what is no longer needed."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..loops.buffer import Buffer
from ..loops.index import ONE, ZERO, Index, maximum
from .commands import ALIGNMENT, aligned
from .launches import Launch

_CACHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Workspace:
    """`slots` follow one another. Each buffer has a slot, and an offset in it."""

    slots: list[Index]
    places: dict[Buffer, tuple[int, Index]]

    @property
    def example_size(self) -> int:
        return sum(slot.example for slot in self.slots)


def plan_workspace(launches: Sequence[Launch], status: Buffer) -> Workspace:
    """Buffers whose sizes are multiples of one unit, such as 1 or the batch size, are packed in one slot.

    Any other takes a free slot, and may widen it.
    """
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    for step, launch in enumerate(launches):
        for buffer in launch.kernel.buffers:
            if buffer.role == "temporary":
                uses[buffer].append(step)
    packed: dict[Index, dict[Buffer, int]] = {ONE: {status: ALIGNMENT}}
    for buffer in uses:
        if multiple := _as_multiple(buffer.nbytes):
            packed.setdefault(multiple[0], {})[buffer] = aligned(max(multiple[1], 1)).example
    lives = {status: (0, len(launches))} | {buffer: (steps[0], steps[-1]) for buffer, steps in uses.items()}

    slots: list[Index] = []
    places: dict[Buffer, tuple[int, Index]] = {}
    for unit, sizes in packed.items():
        starts = _pack(sizes, lives)
        places |= {buffer: (len(slots), unit * start) for buffer, start in starts.items()}
        slots.append(unit * max(starts[buffer] + size for buffer, size in sizes.items()))
    others = uses.keys() - places.keys()
    free_slots: list[int] = []
    for step, launch in enumerate(launches):
        own = [buffer for buffer in launch.kernel.buffers if buffer in others]
        for buffer in (buffer for buffer in own if lives[buffer][0] == step):
            places[buffer] = take_slot(slots, free_slots, aligned(buffer.nbytes)), ZERO
        free_slots += [places[buffer][0] for buffer in own if lives[buffer][1] == step]
    return Workspace(slots, places)


def _as_multiple(size: Index) -> tuple[Index, int] | None:
    """A unit and a factor, unless aligning the factor would waste much."""
    if size.static is not None:
        return ONE, size.static
    (monomial, factor), *others = size.terms.items()
    fits = factor > 0 and (factor % ALIGNMENT == 0 or factor >= 8 * ALIGNMENT)
    return (Index({monomial: 1}), factor) if fits and not others else None


def _pack(sizes: Mapping[Buffer, int], lives: Mapping[Buffer, tuple[int, int]]) -> dict[Buffer, int]:
    """In the order of use, which reuses memory that is in the cache, unless that leaves large holes."""

    def in_order(buffers: Iterable[Buffer]) -> tuple[int, dict[Buffer, int]]:
        placed: list[tuple[int, int, int, int]] = []
        starts = {}
        for buffer in buffers:
            born, dies = lives[buffer]
            taken = [(start, end) for start, end, first, last in placed if first <= dies and born <= last]
            starts[buffer] = start = _best_gap(taken, sizes[buffer])
            bisect.insort(placed, (start, start + sizes[buffer], born, dies))
        return max(end for _, end, _, _ in placed), starts

    total, starts = in_order(sizes)
    if total < _CACHED_BYTES:
        return starts
    least, by_size = in_order(sorted(sizes, key=lambda buffer: -sizes[buffer]))
    return by_size if least < 0.95 * total else starts


def _best_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    gaps, reached = [], 0
    for start, end in taken:
        if start - reached >= size:
            gaps.append((start - reached, reached))
        reached = max(reached, end)
    return min(gaps, default=(0, reached))[1]


def take_slot(slots: list[Index], free: list[int], size: Index) -> int:
    """A free slot of a similar size, widened if need be, or else a new one."""

    def misfit(slot: int) -> tuple[bool, int]:
        return slots[slot] != size, abs(slots[slot].example - size.example)

    similar = [
        slot for slot in reversed(free) if size.example <= 4 * slots[slot].example <= 16 * size.example
    ]
    if not similar:
        slots.append(size)
        return len(slots) - 1
    slot = min(similar, key=misfit)
    free.remove(slot)
    if size not in _alternatives(slots[slot]):
        slots[slot] = maximum(slots[slot], size)
    return slot


def _alternatives(size: Index) -> list[Index]:
    """The sizes that a slot is the maximum of."""
    if size.atom is None or getattr(size.atom, "function", "") != "max":
        return [size]
    return [each for operand in size.atom.operands for each in _alternatives(operand)]
