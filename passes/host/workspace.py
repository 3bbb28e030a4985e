"""Places a call's temporaries in one block of memory, reusing what is no longer needed."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from ..loops.buffer import Buffer
from ..loops.index import Index, as_index, maximum
from .commands import ALIGNMENT, aligned
from .launches import Launch


@dataclass(frozen=True)
class Workspace:
    """`slots` follow one another. Each buffer has a slot, and an offset in it."""

    slots: list[Index]
    places: dict[Buffer, tuple[int, int]]

    @property
    def example_size(self) -> int:
        return sum(slot.example for slot in self.slots)


def plan_workspace(launches: Sequence[Launch], status: Buffer) -> Workspace:
    """Static buffers share the first slot. A dynamic one takes a free slot, and may widen it."""
    uses: defaultdict[Buffer, list[int]] = defaultdict(list)
    for step, launch in enumerate(launches):
        for buffer in launch.kernel.buffers:
            if buffer.role == "temporary":
                uses[buffer].append(step)

    slots, places = [as_index(ALIGNMENT)], {status: (0, 0)}
    taken = [(0, ALIGNMENT)]
    free_slots: list[int] = []
    for step, launch in enumerate(launches):
        temporaries = [buffer for buffer in launch.kernel.buffers if buffer in uses]
        for buffer in (buffer for buffer in temporaries if uses[buffer][0] == step):
            if buffer.nbytes.static is None:
                places[buffer] = _take_slot(slots, free_slots, aligned(buffer.nbytes)), 0
                continue
            size = aligned(max(buffer.nbytes.static, 1)).example
            start = _best_gap(taken, size)
            bisect.insort(taken, (start, start + size))
            places[buffer], slots[0] = (0, start), maximum(slots[0], start + size)
        for buffer in (buffer for buffer in temporaries if uses[buffer][-1] == step):
            slot, start = places[buffer]
            if slot:
                free_slots.append(slot)
            else:
                del taken[bisect.bisect_left(taken, (start, 0))]
    return Workspace(slots, places)


def _best_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    gaps = [(start - end, end) for (_, end), (start, _) in pairwise(taken)]
    return min((gap for gap in gaps if gap[0] >= size), default=(0, taken[-1][1]))[1]


def _take_slot(slots: list[Index], free: list[int], size: Index) -> int:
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
