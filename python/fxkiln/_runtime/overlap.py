"""Lets calls on one module overlap. Each runs in a lane: a session with scratch memory of its own."""

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .._base import machine
from .._base.errors import Error
from .session import Session

# Even when one call keeps the device busy, a second can do its work in Python meanwhile.
_FEWEST_LANES = 2

Lane = tuple[Session, Mapping[str, Any]]


def default_limit(session: Session) -> int:
    """Threads that pass one tensor to be updated in place rely on taking turns."""
    signatures = session.program.manifest.entry_points.values()
    mutates = any(spec.mutated for signature in signatures for spec in signature.inputs)
    if mutates or session.state_types or not session.shares_constants:
        return 1
    return max(machine.core_count() // session.device.threads if session.device.is_host else 0, _FEWEST_LANES)


class Lanes:
    """Those beside the module's own, which is `first`. They are made when a call finds all the others busy.

    A lane's lock is what makes a call safe. Its `callers` only steer calls, so they need no lock.
    """

    def __init__(self, first: Session, functions_of: Callable[[Session], Mapping[str, Any]]) -> None:
        self._first, self._functions_of = first, functions_of
        self._others: list[Lane] = []
        self._growing = threading.Lock()
        self._limit: int | None = None

    @property
    def limit(self) -> int:
        self._limit = self._limit or default_limit(self._first)
        return self._limit

    @limit.setter
    def limit(self, count: int) -> None:
        self._limit = count
        del self._others[count - 1 :]

    def least_busy(self, name: str) -> Any:
        """The entry point `name` in that lane, or None if that is the first."""
        best, fewest = None, len(self._first.callers)
        for session, functions in self._others:
            if len(session.callers) < fewest:
                best, fewest = functions[name], len(session.callers)
        if not fewest or len(self._others) + 1 >= self.limit or self._growing.locked():
            return best
        with self._growing:
            if len(self._others) + 1 >= self.limit:
                return best
            try:
                session = self._first.twin()
            except Error as error:
                self._limit = len(self._others) + 1
                warnings.warn(
                    f"at most {self._limit} calls of this module can overlap: {error}", stacklevel=4
                )
                return best
            self._others.append((session, functions := self._functions_of(session)))
            return functions[name]
