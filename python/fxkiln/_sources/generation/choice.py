"""Chooses the next token inside the graph, so that only the token leaves the device."""

import math

import torch
from torch import Tensor

from ..._runtime.generation.recipe import NO_TOKEN, Dial, Mark

# The bits of a float from 0 to 1 are in the order of its value, and there are 30 of them.
_BITS, _BITS_PER_ROUND = 30, 5


def choose(logits: Tensor, marks: Tensor, dials: Tensor, candidates: int) -> Tensor:
    """Samples if `candidates` is the whole vocabulary. A small one makes that work cost nothing instead."""
    dial = {name: dials[:, int(name), None] for name in Dial}
    scores, penalty = logits.float(), dial[Dial.PENALTY]
    penalised = torch.where(scores < 0, scores * penalty, scores / penalty)
    scores = torch.where(marks == int(Mark.SEEN), penalised, scores)
    scores = torch.where(marks == int(Mark.BANNED), -math.inf, scores)
    top = scores.amax(-1, keepdim=True)
    best = _first(scores == top)

    weights = ((scores.narrow(1, 0, candidates) - top) / dial[Dial.TEMPERATURE]).exp()
    weights = _largest(weights, torch.ones_like(weights), dial[Dial.TOP_K])
    weights = _largest(weights, weights, dial[Dial.TOP_P] * weights.sum(-1, keepdim=True))
    weights = torch.where(weights >= dial[Dial.MIN_P], weights, 0)
    running = weights.cumsum(-1)
    drawn = _first((running > dial[Dial.DRAW] * running.amax(-1, keepdim=True)) & (weights > 0))
    is_drawn = (drawn < candidates) & (torch.full((), candidates) == logits.shape[-1])
    return torch.where(top[:, 0].isfinite(), torch.where(is_drawn, drawn, best), NO_TOKEN).long()


def _first(holds: Tensor) -> Tensor:
    """Where it first holds along the last axis, or else a place past the end."""
    places = torch.arange(holds.shape[-1], dtype=torch.int32)
    return torch.where(holds, places, torch.iinfo(torch.int32).max).amin(-1)


def _largest(weights: Tensor, masses: Tensor, enough: Tensor) -> Tensor:
    """Zeroes all but the largest weights whose masses are enough, and their equals.

    Searching for the threshold takes a few sweeps, where sorting a vocabulary would take as long as a step.
    """
    bits = weights.view(torch.int32)
    floor = torch.zeros_like(enough, dtype=torch.int32)
    digits = torch.arange(1, 1 << _BITS_PER_ROUND, dtype=torch.int32)
    for place in reversed(range(0, _BITS, _BITS_PER_ROUND)):
        trials = floor + digits * (1 << place)
        reached = torch.where(bits[:, None] >= trials[..., None], masses[:, None], 0).sum(-1) >= enough
        floor = torch.where(reached, trials, floor).amax(-1, keepdim=True)
    return torch.where(bits >= floor, weights, 0)
