"""Every error that fxkiln raises on purpose."""

from dataclasses import dataclass
from typing import Any


class Error(Exception):
    """Base of all fxkiln errors. `exit_status` is what the command line exits with.

    After a compiler failure, `command` repeats it from the files in the directory `reproducer`.
    """

    exit_status = 2
    reproducer: str | None = None
    command: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor with the finished message, which subclasses do not take.
        return _restore, (type(self), self.args), self.__dict__


def _restore(kind: type[Error], args: tuple[Any, ...]) -> Error:
    return kind.__new__(kind, *args)


class ReadError(Error):
    """A source cannot be turned into a graph. `line` counts from 1 in the original file."""

    def __init__(self, message: str, *, source: str | None = None, line: int | None = None) -> None:
        place = ":".join(str(part) for part in (source, line) if part is not None)
        super().__init__(f"{place}: {message}" if place else message)
        self.reason = message
        self.source = source
        self.line = line


class CaptureError(Error):
    """PyTorch could not trace a live model."""


@dataclass(frozen=True)
class UnsupportedOp:
    name: str
    location: str
    reason: str = ""


class UnsupportedOpError(Error):
    """The graph uses operations that have no lowering. `ops` lists every one."""

    exit_status = 3

    def __init__(
        self,
        ops: list[UnsupportedOp],
        advice: str = "compute it outside the graph and pass the result as an input",
    ) -> None:
        places: dict[str, dict[str, None]] = {}
        for op in ops:
            places.setdefault(f"{op.name}: {op.reason}" if op.reason else op.name, {})[op.location] = None
        lines = []
        for problem, (first, *others) in places.items():
            lines += [f"cannot lower {problem}", f"  at {first}"]
            if others:
                lines.append(f"  and at {len(others)} more {'place' if len(others) == 1 else 'places'}")
        super().__init__("\n".join([*lines, f"  try: {advice}"]))
        self.ops = ops


class CompileError(Error):
    """The importer, a pass or IREE failed or crashed."""

    exit_status = 3


class UsageError(Error):
    """An option, such as a target name, is not valid."""


class LoadError(Error):
    """A module or its weights are missing, damaged or do not belong together."""


class DeviceError(Error):
    """The device is absent, cannot run the module, or failed while running it."""

    exit_status = 3


class CallError(Error):
    """The arguments of a call do not fit the module. The module and its state are unchanged."""


class ContextError(CallError):
    """A text has outgrown a generator's context. `written` is what the call would have returned so far."""

    def __init__(self, message: str, written: Any) -> None:
        super().__init__(message)
        self.written = written
