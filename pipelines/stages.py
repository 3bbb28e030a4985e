"""The names by which `--skip`, `--compile-to` and fxkiln-opt refer to the targets' lists of passes."""

from collections import Counter
from collections.abc import Collection, Sequence

from .._base.errors import UsageError
from ..passes.step import Step

LOOPS = "lower-to-loops"
# Stands for all the passes on the loop IR, and so, as a place to stop, for the last.
KERNELS = "generate-kernels"
_KINDS = ("cpu", "cuda")


def passes_of(kind: str) -> Sequence[Step]:
    """Imports only the back end that is asked for."""
    if kind == "cpu":
        from . import cpu_passes

        return cpu_passes.PASSES
    from . import gpu_passes

    return gpu_passes.PASSES


def stages_of(kind: str) -> list[str]:
    """A name for each of the passes. The second run of a pass is `NAME:2`."""
    runs: Counter[str] = Counter()
    names = []
    for step in passes_of(kind):
        runs[step.name] += 1
        names.append(step.name if runs[step.name] == 1 else f"{step.name}:{runs[step.name]}")
    return names


def all_stages() -> list[str]:
    """Those of every target, in an order that agrees with each."""
    merged: list[str] = []
    for kind in _KINDS:
        place = len(merged)
        for name in reversed(stages_of(kind)):
            if name not in merged:
                merged.insert(place, name)
            place = merged.index(name)
    return merged


def optional_passes(*kinds: str) -> list[str]:
    """In the order in which they first run. With no kind, those of every target."""
    names = {step.name for kind in kinds or _KINDS for step in passes_of(kind) if step.optional}
    return [name for name in (stages_of(*kinds) if len(kinds) == 1 else all_stages()) if name in names]


def is_portable(stage: str) -> bool:
    """Whether only passes that every target shares have run by then."""
    lists = [passes_of(kind)[: passes_until(stage, kind)] for kind in _KINDS]
    return all(each == lists[0] for each in lists)


def check_skippable(skip: Collection[str], kind: str) -> None:
    """Another target's pass may be named too, so that one command line serves every target."""
    for name in skip:
        if name not in optional_passes(kind) and name not in (known := optional_passes()):
            raise UsageError(f"{name!r} cannot be skipped; the optional passes are {', '.join(known)}")


def passes_until(stage: str, kind: str) -> int:
    """How many passes of a target's list come no later than `stage`, which may be another target's."""
    own = stages_of(kind)
    name = own[-1] if stage == KERNELS else stage.removesuffix(":1")
    if name in own:
        return own.index(name) + 1
    if name not in (known := all_stages()):
        raise UsageError(f"there is no stage {stage!r}; the passes are {', '.join([*known, KERNELS])}")
    return sum(each in own for each in known[: known.index(name)])
