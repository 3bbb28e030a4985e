"""The bundle's results: a JSON file that is whole after every job, and the lines that are printed."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxkiln._base.errors import UsageError
from fxkiln._base.files import replacing

from .processes import NOT_REACHED, Outcome

PHASES = ("check", "time", "inductor", "tune", "cores")


class Results:
    """`record["entries"]` holds a mapping for each entry, with an outcome under the name of each phase."""

    def __init__(self, path: Path, heading: dict[str, Any], resume: bool) -> None:
        self.path = path
        self.record = heading | {"ok": False, "entries": []}
        self._entries: dict[str, dict[str, Any]] = {}
        if resume and path.exists():
            try:
                earlier = json.loads(path.read_text())
                is_same_run = all(earlier[key] == heading[key] for key in ("bundle", "device"))
                self._entries = {entry["name"]: entry for entry in earlier["entries"]}
            except (ValueError, KeyError, TypeError):
                is_same_run = False
            if not is_same_run:
                raise UsageError(f"{path} does not hold results of this bundle on this device")

    def outcome(self, name: str, phase: str) -> Outcome:
        """One that has not been reached is listed as such from now on."""
        outcome: Outcome = self._entries.setdefault(name, {"name": name}).setdefault(
            phase, {"problem": NOT_REACHED}
        )
        return outcome

    def add(self, name: str, phase: str, outcome: Outcome) -> None:
        self._entries[name][phase] = outcome
        self.write()

    def _outcomes(self) -> Iterator[tuple[str, str, Outcome]]:
        for phase in PHASES:
            yield from (
                (name, phase, entry[phase]) for name, entry in self._entries.items() if phase in entry
            )

    @property
    def ok(self) -> bool:
        """Every entry was checked, and nothing that was reached has failed."""
        troubled = [(phase, outcome) for _, phase, outcome in self._outcomes() if "problem" in outcome]
        return all(phase != "check" and is_pending(outcome) for phase, outcome in troubled)

    def write(self) -> None:
        self.record |= {"ok": self.ok, "entries": list(self._entries.values())}
        with replacing(self.path) as file:
            file.write(json.dumps(self.record, indent=1).encode() + b"\n")

    def summary(self) -> Iterator[str]:
        """Times, then failures, then counts: the end of the output is what is most surely seen."""
        reached = [each for each in self._outcomes() if not is_pending(each[2])]
        yield from (line(*each) for each in reached if {"milliseconds", "by_cores", "tuned"} & each[2].keys())
        yield from (line(*each) for each in reached if "problem" in each[2])
        omitted = Counter(
            reason
            for *_, outcome in reached
            for reason in [*outcome.get("skipped", {}).values(), *outcome.get("absent", {}).values()]
        )
        yield from (f"{count} trials or peers were left out: {reason}" for reason, count in omitted.items())
        passed = sum(entry["check"].get("ok", False) for entry in self._entries.values())
        device = self.record["device"]
        yield f"{passed} of {len(self._entries)} entries match eager on {device}; see {self.path}"
        if left := sum(is_pending(outcome) for *_, outcome in self._outcomes()):
            yield f"{left} jobs were not reached; --resume goes on with them"


def is_pending(outcome: Outcome) -> bool:
    return outcome.get("problem") == NOT_REACHED


def _times(timed: Outcome) -> str:
    return ", ".join(f"{name} {value:.4g} ms" for name, value in timed.get("milliseconds", {}).items())


def line(name: str, phase: str, outcome: Outcome) -> str:
    parts = [
        f"FAILED: {outcome['problem']}" if "problem" in outcome else "",
        f"error {outcome['error']:.2g}" if outcome.get("ok") else "",
        _times(outcome),
        outcome.get("tuned"),
        outcome.get("skipped", {}).get("timing"),
        *(f"on {count}: {_times(timed)}" for count, timed in outcome.get("by_cores", {}).items()),
        *(f"{peer} failed: {why}" for peer, why in outcome.get("failed_peers", {}).items()),
        *(f"no {peer}" for peer in outcome.get("absent", ())),
    ]
    return f"{phase} {name}: {'; '.join(filter(None, parts))}"
