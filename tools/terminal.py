"""What the commands print: results on standard output, notes and progress on standard error."""

import contextlib
import dataclasses
import json
import math
import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from .._base.progress import listening

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.2
_ERASE_LINE = "\r\x1b[K"


class _StatusLine:
    """Shows the current stage and the time so far, once work has gone on for a moment."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.text = ""
        self._drawn = False

    def update(self, stage: str, detail: str) -> None:
        self.text = f"{stage}: {detail}" if detail else stage

    def erase(self) -> None:
        if self._drawn:
            sys.stderr.write(_ERASE_LINE)
            sys.stderr.flush()
            self._drawn = False

    def draw_until(self, done: threading.Event) -> None:
        start = time.monotonic()
        done.wait(_QUIET_SECONDS)
        while not done.wait(_REDRAW_SECONDS):
            with self.lock, contextlib.suppress(OSError):
                if self.text:
                    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                    line = printable(f"[{time.monotonic() - start:.0f} s] {self.text}").replace("\n", " ")
                    sys.stderr.write(_ERASE_LINE + line[: width - 1])
                    sys.stderr.flush()
                    self._drawn = True


_status = _StatusLine()


@contextlib.contextmanager
def progress() -> Iterator[None]:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield
        return
    done = threading.Event()
    threading.Thread(target=_status.draw_until, args=(done,), daemon=True).start()
    _status.text = "starting"
    try:
        with listening(_status.update):
            yield
    finally:
        done.set()
        with _status.lock:
            _status.text = ""
            _status.erase()


def printable(text: str) -> str:
    """Names come from dumps, and must not be able to send commands to a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def _print(text: str, stream: Any) -> None:
    with _status.lock:
        _status.erase()
        print(printable(text), file=stream, flush=True)


def say(text: str = "") -> None:
    _print(text, sys.stdout)


def note(text: str) -> None:
    _print(f"fxkiln: {text}", sys.stderr)


def say_table(rows: Sequence[Sequence[str]], right: Sequence[int] = (), indent: str = "") -> None:
    """Columns are aligned left, except those in `right`."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))] if rows else []
    for row in rows:
        cells = [(cell.rjust if n in right else cell.ljust)(widths[n]) for n, cell in enumerate(row)]
        say(indent + "  ".join(cells).rstrip())


def say_json(value: Any) -> None:
    say(json.dumps(_plain(value), indent=2))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, bool | int | float | str) else repr(value)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
