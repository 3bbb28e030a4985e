"""Finds out in eager, on a few tokens, which ways of using its cache a model gets right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.generation.recipe import ROWS, SLOTS, SOURCE_SLOTS, Place
from .forward import Forward

TOKENS = 5
_PADDING = 3
_TOLERANCE, _HALF_TOLERANCE = 2e-4, 5e-2


def is_right(forward: Forward, chunks: Sequence[int], pads: bool) -> bool:
    """Whether the text, read in these chunks, gets the scores of the model's own call."""
    padding = _PADDING if pads else 0
    source_length = 0 if forward.source_shape is None else forward.source_shape[0]
    source_padding = padding if forward.source is not None and not forward.source.is_floating_point() else 0
    sizes = {SLOTS: _PADDING + TOKENS, SOURCE_SLOTS: _PADDING + source_length, ROWS: 1}
    # Noise, so that it shows if padding is read.
    random = torch.Generator().manual_seed(0)
    caches = [
        torch.randn(part.resized(sizes[part.size_name]), generator=random).to(part.dtype)
        for part in forward.parts
    ]
    places = torch.zeros(1, len(Place), dtype=torch.int64)
    places[0, Place.SOURCE_WINDOW], places[0, Place.SOURCE_LENGTH] = _PADDING, source_length
    if forward.source is not None:
        pools = [c for c, part in zip(caches, forward.parts, strict=True) if part.size_name == SOURCE_SLOTS]
        forward.encode(forward.source, places, pools)
    places[0, Place.SOURCE_WINDOW] -= source_padding
    for number, tokens in enumerate(forward.tokens.split(list(chunks), 1)):
        # The padding changes from call to call, as it does in use.
        before = padding - number % 2 if pads else 0
        places[0, Place.WINDOW], past = _PADDING - before, before + int(places[0, Place.LENGTH])
        scores = forward.scores(tokens, places, past, source_length + source_padding, caches)
        places[0, Place.LENGTH] += tokens.shape[1]
    return _agree(
        scores, forward.expected, _TOLERANCE if forward.model.dtype.itemsize > 2 else _HALF_TOLERANCE
    )


def _agree(got: Tensor, want: Tensor, tolerance: float) -> bool:
    """A model may give some tokens the lowest score that there is, which must not set the scale."""
    ordinary = want.float().abs() < 1e30
    return bool((got - want)[ordinary].abs().max() <= tolerance * want[ordinary].abs().max())


def reaches(forward: Forward, length: int) -> bool:
    """Whether the model has a position, and a mask, for the last token of a text of this length."""
    source_length = 1 if forward.source_shape is None else forward.source_shape[0]
    sizes = {SLOTS: length, SOURCE_SLOTS: source_length, ROWS: 1}
    # All the layers of one shape share a tensor, since only an error matters.
    shared = {(part.shape, part.dtype): part for part in forward.parts}
    zeros = {key: torch.zeros(p.resized(sizes[p.size_name]), dtype=p.dtype) for key, p in shared.items()}
    places = torch.zeros(1, len(Place), dtype=torch.int64)
    places[0, Place.LENGTH], places[0, Place.SOURCE_LENGTH] = length - 1, source_length
    caches = [zeros[part.shape, part.dtype] for part in forward.parts]
    try:
        forward.scores(forward.tokens[:, :1], places, length - 1, source_length, caches)
    except (IndexError, RuntimeError, ValueError):
        return False
    return True
