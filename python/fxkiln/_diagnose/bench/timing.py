"""Times several contestants in turns, so that a noisy machine treats them alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..._base.progress import announce

# Long enough for another contestant's idle threads to stop spinning.
_PAUSE_SECONDS = 0.1
_TURN_SECONDS = 0.2
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Contestant:
    """`reset` undoes what a call changed, and is not timed."""

    call: Callable[[], Any]
    reset: Callable[[], None] = lambda: None

    def time_once(self) -> float:
        self.reset()
        start = time.perf_counter()
        self.call()
        return time.perf_counter() - start


@dataclass(frozen=True)
class Timing:
    median_seconds: float
    fastest_seconds: float
    calls: int

    @staticmethod
    def of(samples: list[float]) -> "Timing":
        return Timing(statistics.median(samples), min(samples), len(samples))


def interleave(contestants: Mapping[str, Contestant], seconds: float) -> dict[str, Timing]:
    """Gives each contestant turns for about `seconds` in all, and at least three calls."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    deadline = time.perf_counter() + seconds * len(contestants)
    rounds = 0
    collecting = gc.isenabled()
    gc.disable()
    try:
        while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
            rounds += 1
            for name, contestant in contestants.items():
                announce("time", f"round {rounds}, {name}")
                time.sleep(_PAUSE_SECONDS)
                samples[name] += _turn(contestant, min(_TURN_SECONDS, seconds / _FEWEST_ROUNDS))
    finally:
        if collecting:
            gc.enable()
    return {name: Timing.of(times) for name, times in samples.items()}


def _turn(contestant: Contestant, seconds: float) -> list[float]:
    end = time.perf_counter() + seconds
    times = [contestant.time_once()]
    while time.perf_counter() < end:
        times.append(contestant.time_once())
    # The first call of a turn finds sleeping threads and another contestant's data in the caches.
    return times[1:] or times
