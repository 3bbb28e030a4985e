"""Puts an entry through one call, and then through calls by every route."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Protocol

from fxkiln import Module
from fxkiln._diagnose.compare import Comparison

from . import routes
from .processes import Outcome, first_line

FIRST_CALL = "the first call"
# No GPU takes this long for a call. A software device that does is spared the calls that repeat it.
SLOW_SECONDS = 3.0

Trial = Callable[[], list[Comparison]]


class Checkable(Protocol):
    module: Module
    tolerance: float
    # What the latest call took.
    seconds: float

    def first_call(self) -> list[Comparison]: ...

    def later_calls(self, route: routes.Route) -> list[Comparison]: ...


def mismatch(comparisons: list[Comparison]) -> str:
    return "; ".join([str(each) for each in comparisons if not each.ok][:3])


def check(entry: Checkable, more: Mapping[str, Trial]) -> Iterator[Outcome]:
    """After the first call, a trial that fails does not stop the others: which of them fail is a finding."""
    by_route = routes.routes(entry.module)
    obstacles = {name: route.obstacle for name, route in by_route.items() if route.obstacle}
    trials: dict[str, Trial] = {
        FIRST_CALL: entry.first_call,
        **{name: partial(entry.later_calls, route) for name, route in by_route.items()},
        **more,
    }
    passed, failed, worst = [], {}, 0.0
    for name, trial in trials.items():
        if name in obstacles:
            continue
        yield {"doing": name}
        try:
            comparisons = trial()
            problem = mismatch(comparisons)
        except Exception as error:
            comparisons, problem = [], first_line(error)
        worst = max([worst, *(each.error for each in comparisons if math.isfinite(each.error))])
        if problem:
            failed[name] = problem
        else:
            passed.append(name)
        if name == FIRST_CALL and entry.seconds > SLOW_SECONDS:
            obstacles = dict.fromkeys(list(trials)[1:], f"a call takes over {SLOW_SECONDS:g} s") | obstacles
        yield {"passed": passed, "failed": failed, "skipped": obstacles, "error": worst}
        if FIRST_CALL in failed:
            break
    yield {"doing": "", "ok": not failed, "tolerance": entry.tolerance}
    if failed:
        yield {"problem": "; ".join(f"{name}: {problem}" for name, problem in failed.items())}


def can_be_timed(checked: Outcome) -> bool:
    """A fault that only another route shows leaves the times of plain calls worth having."""
    cleared = {*checked.get("passed", ()), *checked.get("skipped", ())}
    return cleared >= {FIRST_CALL, routes.HOST, routes.DEVICE}
