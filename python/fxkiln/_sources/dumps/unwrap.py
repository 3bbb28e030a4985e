"""Strips what a logger, a quote or a comment puts before each line of a graph.

No prefix format is built in. The text before a graph's first line is taken as the pattern.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .text import Document

_LONGEST_PREFIX = 600
# How many lines of other processes may come between two lines of one graph.
_LONGEST_INTERRUPTION = 2000

# The numbers that tell interleaved processes apart must match exactly; the others may vary.
_PREFIX_PART = re.compile(
    r"(?P<process>(?i:rank|pid|default|worker|tp|dp|pp)[ =_:]?\d++|(?<=\.\d{6} )\d++(?= ))"
    r"|(?P<number>\d++)|(?P<space>\s++)|."
)
_LOOKS_LIKE_CODE = re.compile(r"\s*+(?:\w++\s*+(?::\s*+\"?\w++[\[(]|[-+*/]?=|\[|\.\w)|return\b|%|[)\]}])")


class Line(NamedTuple):
    position: int
    number: int
    text: str


class Unwrapped:
    """The lines around a graph whose first line is `start`, with `prefix` before it."""

    def __init__(self, document: Document, start: int, prefix: str) -> None:
        self._document = document
        self._start = start
        self._first = document.lines[start][len(prefix.rstrip()) :]
        self._pattern = _pattern(prefix.strip()) if 0 < len(prefix.strip()) < _LONGEST_PREFIX else None
        if self._pattern and not self._repeats(self._pattern):
            self._pattern = None

    @property
    def prefixed(self) -> bool:
        return self._pattern is not None

    def following(self, position: int, stop: int | None = None) -> Iterator[Line]:
        return self._lines(range(position, len(self._document.lines) if stop is None else stop))

    def preceding(self, position: int, stop: int = 0) -> Iterator[Line]:
        """The lines before `position`, nearest first, down to `stop`."""
        return self._lines(range(position - 1, stop - 1, -1))

    def _repeats(self, pattern: re.Pattern[str]) -> bool:
        """Whether the prefix is on every line, not on the first alone."""
        for line in self._document.lines[self._start + 1 : self._start + _LONGEST_INTERRUPTION]:
            if pattern.match(line):
                return True
            if _LOOKS_LIKE_CODE.match(line):
                return False
        return False

    def _lines(self, positions: range) -> Iterator[Line]:
        lines, numbers, pattern = self._document.lines, self._document.numbers, self._pattern
        interruption = 0
        for position in positions:
            text = lines[position]
            if position == self._start:
                text = self._first
            elif pattern and (prefix := pattern.match(text)):
                text = text[prefix.end() :]
                interruption = 0
            elif pattern:
                interruption += 1
                if interruption > _LONGEST_INTERRUPTION:
                    return
                if text.strip() != "..." and not _LOOKS_LIKE_CODE.match(text):
                    continue
            yield Line(position, numbers[position], text)


def _pattern(prefix: str) -> re.Pattern[str]:
    if prefix in (">>>", "..."):
        return re.compile(r"\s*+(?:>>>|\.\.\.)(?= .)")
    variable = {"number": r" *+\d++", "space": r"\s*+"}
    parts = (
        variable.get(part.lastgroup or "") or re.escape(part[0]) for part in _PREFIX_PART.finditer(prefix)
    )
    return re.compile(r"\s*+" + "".join(parts))
