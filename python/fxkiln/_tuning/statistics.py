"""Decides from noisy times which of two things is faster."""

import math
import time
from collections.abc import Callable, Sequence

# How often two things that are equally fast may be taken for unequal.
_FALSE_WINS = 0.01
FEWEST_PAIRS = 7  # With fewer, even a clean sweep is likelier than that.
_MOST_PAIRS = 400

Timed = Callable[[], float]


def ratios(first: Timed, second: Timed, fewest: int, seconds: float) -> list[float]:
    """The second's time over the first's, in pairs of calls that take turns to go first."""
    found: list[float] = []
    deadline = time.monotonic() + seconds
    while len(found) < fewest or (time.monotonic() < deadline and len(found) < _MOST_PAIRS):
        if len(found) % 2:
            other, one = second(), first()
        else:
            one, other = first(), second()
        found.append(max(other, 1e-9) / max(one, 1e-9))
    return found


def is_surely_below(values: Sequence[float], limit: float) -> bool:
    """A sign test of their median, which outliers do not sway."""
    count, below = len(values), sum(value < limit for value in values)
    return sum(math.comb(count, n) for n in range(below, count + 1)) / 2**count <= _FALSE_WINS
