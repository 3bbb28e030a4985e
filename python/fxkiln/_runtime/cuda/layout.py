"""Where the tensors of a call lie while its kernels run.

A graph is fixed to its addresses, so small tensors pass through one block of device memory. Its start
mirrors a block of host memory, with one copy each way:

    | host arguments | tables | status | mutated host arguments | host results | device tensors |
    |<------------------------ copied in --------------------->|
                              |<---------------- copied out ----------------->|

The relay kernel moves the device tensors in and out, by the tables. Larger tensors are used where they lie.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_ALIGNMENT = 256
# The most that passes through the block. A relayed tensor is copied once more than it would otherwise be.
_HOST_BYTES = 32 << 20
_RELAYED_BYTES = 8 << 20
# With fewer launches, a graph for each set of addresses is quicker than two more launches in one.
_LEAST_LAUNCHES = 4
VECTOR_BYTES = 16  # Kernels load this much at once, from addresses that are multiples of it.
ROW_BYTES = 24  # Of a table: a source, a target and a length.
STATUS_BYTES = 4


@dataclass(eq=False, slots=True)
class Slot:
    """An argument that the module reads, or a result. `position` counts the arguments, then the results."""

    position: int
    shape: tuple[int, ...]
    dtype: str
    length: int
    on_host: bool
    goes_in: bool
    comes_out: bool
    offset: int = 0  # In the block, if it is there.


class Layout:
    def __init__(self, slots: Sequence[Slot], launches: int, *, has_block: bool, is_guarded: bool) -> None:
        movable = slots if has_block else ()
        staged = _smallest([slot for slot in movable if slot.on_host], _HOST_BYTES)
        relayed = _smallest([slot for slot in movable if _is_worth_relaying(slot, launches)], _RELAYED_BYTES)
        self.slots = slots
        self.in_block = {*staged, *relayed}
        self.addressed = [slot for slot in slots if slot not in self.in_block]
        self.staged_in, self.staged_out = _by_direction(staged)
        self.relayed_in, self.relayed_out = _by_direction(relayed)
        # What takes memory from the pool: results that are not staged, and large host arguments.
        self.pooled = [
            slot for slot in slots if (slot not in self.in_block if slot.on_host else not slot.goes_in)
        ]
        self.pooled_bytes = sum(slot.length for slot in self.pooled)
        self.is_guarded = is_guarded

        self.size = 0
        self._place([slot for slot in staged if not slot.comes_out])
        self.tables = self._reserve(ROW_BYTES * (len(self.relayed_in) + len(self.relayed_out)))
        self.status = self._reserve(STATUS_BYTES * is_guarded)
        self._place([slot for slot in self.staged_out if slot.goes_in])
        self.copied_in = self.size
        self._place([slot for slot in self.staged_out if not slot.goes_in])
        self.mirrored = self.size
        self._place(relayed)

    def _reserve(self, length: int) -> int:
        start = self.size
        self.size += _aligned(length)
        return start

    def _place(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.offset = self._reserve(slot.length)


def _is_worth_relaying(slot: Slot, launches: int) -> bool:
    # LLVM may widen the last load from a tensor to a whole vector, which the block has room for.
    is_ragged = slot.goes_in and slot.length % VECTOR_BYTES != 0
    return not slot.on_host and (launches >= _LEAST_LAUNCHES or is_ragged)


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT


def _smallest(slots: Sequence[Slot], budget: int) -> list[Slot]:
    chosen = []
    for slot in sorted(slots, key=lambda slot: slot.length):
        budget -= _aligned(max(slot.length, 1))
        if budget < 0:
            break
        chosen.append(slot)
    return chosen


def _by_direction(slots: Sequence[Slot]) -> tuple[list[Slot], list[Slot]]:
    return [slot for slot in slots if slot.goes_in], [slot for slot in slots if slot.comes_out]
