"""Lets long work say what it is doing to whoever listens. Only `shown` ever prints."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, str], None]

_listener: ContextVar[Listener | None] = ContextVar("fxkiln_progress", default=None)


def announce(stage: str, detail: str = "") -> None:
    if listener := _listener.get():
        listener(stage, detail)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def shown() -> Iterator[None]:
    """For a wait that the caller asked for: if nobody listens, a terminal shows one line of progress."""
    if _listener.get() is not None or not (sys.stderr and sys.stderr.isatty()):
        yield
        return

    def draw(text: str) -> None:
        print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True)

    try:
        with listening(lambda stage, detail: draw(f"fxkiln: {detail}") if stage == "tune" else None):
            yield
    finally:
        draw("")
