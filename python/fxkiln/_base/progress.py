"""Lets long work say what it is doing to whoever listens. The library itself never prints."""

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
