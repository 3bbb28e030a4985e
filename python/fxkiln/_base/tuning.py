"""What tuning found, and the file of plans that carries it to another compile. The file is JSON."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UsageError
from .files import PathLike, replacing

FORMAT_VERSION = 1
_FORMAT = "fxkiln plans"
_MOST_BYTES = 16 << 20
_LONGEST_PLAN = 10_000


@dataclass(frozen=True)
class TunedKernel:
    """`key` stands for every nest that is alike. `plan` is None where the default stays."""

    key: str
    kind: str
    plan: str | None
    launches: int = 0
    # Of one launch, by itself.
    default_seconds: float = 0.0
    seconds: float = 0.0


@dataclass(frozen=True)
class Rejection:
    """A candidate that gave another result, did not compile, crashed or hung."""

    key: str
    plan: str
    reason: str


@dataclass(frozen=True)
class Tuning:
    target: str
    device: str
    kernels: tuple[TunedKernel, ...] = ()
    # Another target, whose plan a kernel takes unless it has one here.
    defaults_from: str = ""
    tried: int = 0
    rejected: tuple[Rejection, ...] = ()
    skipped: tuple[Rejection, ...] = ()  # Kernels whose default could not be timed or checked by itself.
    seconds: float = 0.0
    # Of the whole module with the winning plans, whether or not they were kept. None if it was not timed.
    speedup: float | None = None
    # Why the plans that won by themselves were not kept.
    discarded: str = ""

    @property
    def plans(self) -> tuple[tuple[str, str], ...]:
        return tuple((kernel.key, kernel.plan) for kernel in self.kernels if kernel.plan)

    def describe(self) -> str:
        if self.discarded:
            outcome = f"the defaults stay, as {self.discarded}"
        elif not self.plans:
            outcome = "none beat its default"
        else:
            outcome = f"kept {len(self.plans)}"
            outcome += f", and the module is {self.speedup:.2f} times as fast" if self.speedup else ""
        rejected = f" and rejected {len(self.rejected)} as faulty" if self.rejected else ""
        return f"tuning tried {self.tried} plans for {len(self.kernels)} kernels in {self.seconds:.0f} s" + (
            f"{rejected}: {outcome}"
        )

    def save(self, path: PathLike) -> None:
        """Writes a file for `plans=`. One that is already there keeps its plans for other kernels."""
        own = {kernel.key for kernel in self.kernels}
        others = [kernel for kernel in saved_at(Path(path), self.target) if kernel.key not in own]
        contents = {
            "format": _FORMAT,
            "version": FORMAT_VERSION,
            "target": self.target,
            "defaults_from": self.defaults_from,
            "device": self.device,
            "kernels": [dataclasses.asdict(kernel) for kernel in (*others, *self.kernels)],
        }
        with replacing(Path(path)) as file:
            file.write(json.dumps(contents, indent=1).encode() + b"\n")


def saved_at(path: Path, target: str) -> tuple[TunedKernel, ...]:
    """What saving plans for `target` would add to. Raises if it would destroy something else."""
    if path.is_dir() or not path.parent.is_dir():
        reason = "it is a directory" if path.is_dir() else f"there is no directory {path.parent}"
        raise UsageError(f"cannot write {path}: {reason}")
    if not path.is_file() or not path.stat().st_size:
        return ()
    advice = "try: remove it, or save the plans under another name"
    try:
        earlier = read_plans(path)
    except UsageError as error:
        raise UsageError(f"{str(error).splitlines()[0]}\n  {advice}") from None
    if earlier.target != target:
        raise UsageError(f"{path} holds plans for {earlier.target}, and these are for {target}\n  {advice}")
    return earlier.kernels


def read_plans(path: Path) -> Tuning:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the plans in {path}: {error.strerror}") from error
    if len(data) > _MOST_BYTES:
        raise UsageError(f"{path} is not a file of plans: it has more than {_MOST_BYTES >> 20} MiB")
    try:
        contents = json.loads(data, object_pairs_hook=_without_repeats)
        if not isinstance(contents, dict) or contents.get("format") != _FORMAT:
            raise UsageError(f"{path} is not a file of plans, such as --save-plans writes")
        if (version := _field(contents, "version", int)) != FORMAT_VERSION:
            raise UsageError(
                f"{path} has format version {version}, and this fxkiln reads version {FORMAT_VERSION}\n"
                "  try: tune again"
            )
        kernels = tuple(map(_kernel, _field(contents, "kernels", list)))
        _without_repeats([(kernel.key, kernel) for kernel in kernels])
        target, device, defaults = (_field(contents, n, str) for n in ("target", "device", "defaults_from"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not a file of plans: {error}") from None
    return Tuning(target, device, kernels, defaults)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name[:40]!r} is given twice")
        found[name] = value
    return found


def _field(record: Any, name: str, *kinds: type) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing")
    if type(record[name]) not in kinds:
        raise ValueError(f"{name!r} cannot be {json.dumps(record[name])[:40]}")
    return record[name]


def _kernel(record: Any) -> TunedKernel:
    key, plan = _field(record, "key", str), _field(record, "plan", str, type(None))
    if not re.fullmatch(r"[0-9a-f]{24}", key):
        raise ValueError(f"{key[:40]!r} is not the key of a kernel")
    if plan is not None and not 0 < len(plan) <= _LONGEST_PLAN:
        raise ValueError(f"the plan of {key} is empty or too long")
    times = [_field(record, name, int, float) for name in ("default_seconds", "seconds")]
    return TunedKernel(key, _field(record, "kind", str), plan, _field(record, "launches", int), *times)
