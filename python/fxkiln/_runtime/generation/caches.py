"""The memory in which some texts keep their past, and the calls that extend it."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._base import dtypes
from ..._base.signature import TensorType
from ..module import Module
from .recipe import LEAST_PADDING, ROWS, SLOTS, SOURCE_SLOTS, Dial, Place, Recipe
from .text import Text

# Of an entry point's arguments, those before the caches.
_CONTROLS = 8


@dataclass(eq=False)
class Seat:
    """Where one text lies in the caches, and the tokens that have been read into it."""

    row: int
    first_slot: int
    first_source_slot: int
    source_length: int
    held: list[int] = field(default_factory=list)


def _laid_out(lengths: Sequence[int], capacities: Sequence[int], padding: int) -> tuple[list[int], int]:
    """Each text's first slot, and the total. The longest text's window must fit before each one's end."""
    firsts, end = [], 0
    for length, capacity in zip(lengths, capacities, strict=True):
        firsts.append(max(end, max(lengths) - length + padding + LEAST_PADDING))
        end = firsts[-1] + capacity
    return firsts, end + LEAST_PADDING


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Caches:
    def __init__(
        self, module: Module, recipe: Recipe, texts: Sequence[Text], capacities: Sequence[int]
    ) -> None:
        self._module, self._recipe = module, recipe
        sources = [0 if t.source is None else recipe.source_length or len(t.source) for t in texts]
        firsts, slots = _laid_out([len(text.tokens) for text in texts], capacities, recipe.padding)
        source_firsts, source_slots = _laid_out(sources, sources, recipe.padding)
        self.seats = [
            Seat(row, *rest) for row, rest in enumerate(zip(firsts, source_firsts, sources, strict=True))
        ]
        sizes = {SLOTS: slots, SOURCE_SLOTS: source_slots, ROWS: max(len(texts), 2)}
        types = [spec.type for spec in module["step"].signature.inputs[_CONTROLS:] if spec.type]
        self._tensors = [self._zeros(kind, sizes) for kind in types]
        self._of_sources = [
            t for t, kind in zip(self._tensors, types, strict=True) if SOURCE_SLOTS in kind.shape
        ]
        self.can_rewind = not any(ROWS in kind.shape for kind in types)
        # The same memory from call to call is quicker to bind.
        self._places = np.zeros((len(texts), len(Place)), np.int64)
        self._tokens = np.zeros(max(len(texts), recipe.longest_chunk), np.int64)
        self._marks = np.zeros((len(texts), recipe.vocabulary), np.uint8)
        self._dials = np.ones((len(texts), len(Dial)), np.float32)
        self._chosen = np.zeros(len(texts), np.int64)
        self._last_call: tuple[tuple[int, ...], Callable[[], object]] | None = None

    def _zeros(self, kind: TensorType, sizes: dict[str, int]) -> Any:
        """On the CPU, only the pages that a text reaches take memory."""
        shape = [size if isinstance(size, int) else sizes[size] for size in kind.shape]
        dtype, count = dtypes.NUMPY[kind.dtype], math.prod(shape)
        pages = mmap.mmap(-1, max(count * dtype.itemsize, 1), flags=mmap.MAP_PRIVATE)
        array = np.frombuffer(pages, dtype, count).reshape(shape)
        return array if self._module._session.device.is_host else self._module.to_device(array)

    def encode(self, seat: Seat, source: np.ndarray) -> None:
        self._places[0, Place.SOURCE_WINDOW] = seat.first_source_slot
        self._module["encode"](source[None], self._places[:1], *self._of_sources)

    def extend(self, group: Sequence[tuple[Seat, Text]], count: int) -> None:
        """Reads `count` more tokens of each text. One that has been read to its end gets its next token."""
        recipe, size = self._recipe, len(group)
        past = max(len(seat.held) for seat, _ in group)
        source_span = max(1, *(seat.source_length for seat, _ in group))
        if recipe.padding:
            past = (
                min(_rounded_up(past + count + LEAST_PADDING, recipe.padding), recipe.widest_window) - count
            )
            source_span = recipe.source_length or _rounded_up(source_span, recipe.padding)
        tokens = self._tokens[: size * count].reshape(size, count)
        are_choosing, candidates = [], 2
        for n, (seat, text) in enumerate(group):
            length = len(seat.held)
            tokens[n] = text.tokens[length : length + count]
            source_window = seat.first_source_slot + seat.source_length - source_span
            self._places[n] = (
                seat.first_slot + length - past,
                length,
                seat.row,
                source_window,
                seat.source_length,
            )
            are_choosing.append(length + count == len(text.tokens))
            if are_choosing[-1]:
                text.prepare(self._marks[n], self._dials[n])
                candidates = recipe.vocabulary if text.samples else candidates
        entry_point = "read" if count > 1 else "step_batch" if size > 1 else "step"
        sizes = (size, count, past, source_span, candidates)
        if self._last_call is not None and self._last_call[0] == sizes:
            self._last_call[1]()
        else:
            rows = (self._marks[:size], self._dials[:size], candidates, self._chosen[:size])
            leaves = (tokens, self._places[:size], past, source_span, *rows, *self._tensors)
            self._last_call = sizes, self._module[entry_point]._call_and_keep(leaves)
        for n, (seat, text) in enumerate(group):
            seat.held += tokens[n].tolist()
            if are_choosing[n]:
                text.accept(int(self._chosen[n]))
