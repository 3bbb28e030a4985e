"""Spends a budget of time on candidates, most of it on the kernels that take the most time."""

import itertools
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .._base.errors import CompileError, ReadError, UnsupportedOpError, UsageError
from .._base.progress import announce
from .._base.trials import Subject
from .._base.tuning import Rejection, TunedKernel, Tuning
from .bench import Bench, Failure
from .kernel_trials import Trial

# Each run of the compiler has a fixed cost, but a batch cannot be cut short, or learn from its own results.
_FEWEST_IN_A_BATCH, _MOST_IN_A_BATCH = 4, 24
# Kernels with less of the module's time could gain nothing that shows.
_LEAST_SHARE = 0.002
# A plan that came this near to the best may be better in one of its fields.
_NEAR = 1.03


class Supply(Protocol):
    """Where trials come from: the compiler, or a bundle that carries them."""

    def trials(self, wanted: Sequence[tuple[Subject, str]]) -> list[Trial]: ...

    def neighbours(self, subject: Subject, plans: Sequence[str]) -> list[str]:
        """More plans, like the first of these."""


@dataclass
class _Contest:
    subject: Subject
    default: Trial
    champion: Trial
    default_seconds: float
    waiting: list[str]
    # Of each plan that was tried: its time over the default's. None if it is faulty.
    ratios: dict[str, float | None] = field(default_factory=dict)
    explored: str = ""  # The champion whose neighbours have been listed.

    @property
    def seconds(self) -> float:
        return self.default_seconds * (self.ratios.get(self.champion.plan) or 1)


class Search:
    def __init__(self, bench: Bench, supply: Supply) -> None:
        self._bench, self._supply = bench, supply
        self._contests: dict[str, _Contest] = {}
        self._rejected: list[Rejection] = []
        self._skipped: list[Rejection] = []
        self.tried = 0

    def found(self, target: str, device: str, defaults_from: str) -> Tuning:
        kernels = tuple(
            TunedKernel(
                key,
                each.subject.kind,
                None if each.champion is each.default else each.champion.plan,
                each.subject.launches,
                each.default_seconds,
                each.seconds,
            )
            for key, each in self._contests.items()
        )
        return Tuning(
            target, device, kernels, defaults_from, self.tried, (*self._rejected,), (*self._skipped,)
        )

    def time_defaults(self, subjects: Sequence[Subject], deadline: float) -> None:
        announce("tune", f"timing {len(subjects)} kernels")
        for subject, trial in self._loaded([(subject, subject.plans[0]) for subject in subjects]):
            if self._contests and time.monotonic() > deadline:
                return
            try:
                seconds = self._bench.seconds(subject, trial)
            except Failure as failure:
                self._reject(subject, trial.plan, f"the default cannot be timed alone: {failure}")
            else:
                self._contests[subject.key] = _Contest(
                    subject, trial, trial, seconds, list(subject.plans[1:])
                )

    def run(self, deadline: float, limit: float) -> None:
        """Aims to end by `deadline`. What has been compiled by then is still tried, until `limit`."""
        count, start = 2 * _FEWEST_IN_A_BATCH, time.monotonic()
        while time.monotonic() < deadline and (batch := self._next_batch(count)):
            self._announce(f"compiling {len(batch)} more", deadline)
            for subject, trial in self._loaded(batch):
                if time.monotonic() > limit:
                    return
                self._announce(subject.kind, deadline)
                self._try(self._contests[subject.key], trial)
            now = time.monotonic()
            count = min(int((deadline - now) / (now - start) * max(self.tried, 1)), _MOST_IN_A_BATCH)
            if count < _FEWEST_IN_A_BATCH:
                return

    def _announce(self, doing: str, deadline: float) -> None:
        wins = sum(each.champion is not each.default for each in self._contests.values())
        left = max(deadline - time.monotonic(), 0)
        announce("tune", f"{self.tried} plans tried, {wins} kernels faster, {left:.0f} s left; {doing}")

    def _next_batch(self, count: int) -> list[tuple[Subject, str]]:
        """A kernel gets candidates in proportion to its time. Those of one kernel come together."""
        stakes = {key: each.seconds * each.subject.launches for key, each in self._contests.items()}
        least = _LEAST_SHARE * sum(stakes.values())
        taken: dict[str, list[str]] = {key: [] for key, stake in stakes.items() if stake >= least}
        unspent = set(taken)
        while unspent and sum(map(len, taken.values())) < count:
            key = max(unspent, key=lambda k: stakes[k] / (1 + len(self._contests[k].ratios) + len(taken[k])))
            if (plan := self._next_plan(self._contests[key], taken[key])) is None:
                unspent.remove(key)
            else:
                taken[key].append(plan)
        return [(self._contests[key].subject, plan) for key, plans in taken.items() for plan in plans]

    def _next_plan(self, contest: _Contest, taken: Sequence[str]) -> str | None:
        best = contest.champion.plan
        if contest.default.plan in contest.ratios:  # It cannot be checked.
            return None
        if contest.explored != best and (contest.champion is not contest.default or not contest.waiting):
            limit = _NEAR * (contest.ratios.get(best) or 1)
            near = sorted((ratio, plan) for plan, ratio in contest.ratios.items() if ratio and ratio < limit)
            more = self._supply.neighbours(contest.subject, [best, *(plan for _, plan in near)])
            contest.waiting, contest.explored = list(_in_turn(contest.waiting, more)), best
        known = {contest.default.plan, *contest.ratios, *taken}
        contest.waiting = [plan for plan in contest.waiting if plan not in known]
        return contest.waiting.pop(0) if contest.waiting else None

    def _loaded(self, wanted: Sequence[tuple[Subject, str]]) -> list[tuple[Subject, Trial]]:
        """Halves a batch that does not compile or load, until it has found the plans that are to blame."""
        if not wanted:
            return []
        try:
            trials = self._supply.trials(wanted)
            for module in dict.fromkeys(trial.module for trial in trials):
                self._bench.load(module)
        except (CompileError, ReadError, UnsupportedOpError, UsageError, Failure) as error:
            if len(wanted) == 1:
                self._reject(*wanted[0], f"it cannot be built: {str(error).splitlines()[0]}")
                return []
            return self._loaded(wanted[: len(wanted) // 2]) + self._loaded(wanted[len(wanted) // 2 :])
        return [(subject, trial) for (subject, _), trial in zip(wanted, trials, strict=True)]

    def _try(self, contest: _Contest, trial: Trial) -> None:
        subject = contest.subject
        if contest.default.plan in contest.ratios:
            return
        try:
            self._bench.prepare(subject, contest.default)
        except Failure as failure:
            self._reject(subject, contest.default.plan, f"the default cannot be checked alone: {failure}")
            return
        try:
            ratio, wins = self._bench.race(contest.champion, trial)
        except Failure as failure:
            self._reject(subject, trial.plan, str(failure))
            return
        self.tried += 1
        contest.ratios[trial.plan] = ratio * (contest.ratios.get(contest.champion.plan) or 1)
        if wins:
            contest.champion = trial

    def _reject(self, subject: Subject, plan: str, reason: str) -> None:
        is_default = plan == subject.plans[0]
        self.tried += not is_default
        (self._skipped if is_default else self._rejected).append(Rejection(subject.key, plan, reason))
        if subject.key in self._contests:
            self._contests[subject.key].ratios[plan] = None


def _in_turn(first: Sequence[str], second: Sequence[str]) -> Iterable[str]:
    return dict.fromkeys(plan for pair in itertools.zip_longest(first, second) for plan in pair if plan)
