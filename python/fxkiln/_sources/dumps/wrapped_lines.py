"""Rejoins the lines that a terminal broke at its right edge, often in the middle of a word."""

import re
from collections import Counter
from itertools import pairwise

from .text import Document

_NARROWEST = 60
# Copying drops the spaces at the end of a row, and FX never prints more than two together.
_DROPPED_SPACES = 2
_COMPARED_START = 6
_NEW_LINE = re.compile(r"\s{4}|\t|\s*+$|```|%\w++ :|return\b|# ")
_STATEMENT = re.compile(r"torch\.ops\.|;  \w++ = ")


def rejoined(document: Document) -> tuple[Document, int] | None:
    """The document before it was wrapped, and the terminal's width; None if nothing suggests one."""
    lines = document.lines
    widths = Counter(
        len(line)
        for line, following in pairwise(lines)
        if len(line) >= _NARROWEST and not _NEW_LINE.match(following)
    )
    if not widths:
        return None
    usual = max(widths, key=lambda candidate: (widths[candidate], candidate))
    # Most rows may have ended in a space. No row of the code is longer than the terminal is wide.
    lengths = (len(line) for line in lines if line.startswith("    "))
    width = max((length for length in lengths if 0 <= length - usual <= _DROPPED_SPACES), default=usual)
    rows: list[list[str]] = []
    numbers = []
    for line, number in zip(lines, document.numbers, strict=True):
        if rows and width - _DROPPED_SPACES <= len(rows[-1][-1]) <= width and _continues(rows[-1][0], line):
            rows[-1][-1:] = [rows[-1][-1].ljust(width), line]
        else:
            rows.append([line])
            numbers.append(number)
    return Document(["".join(parts) for parts in rows], numbers), width


def _continues(first: str, line: str) -> bool:
    """A line can fill a row by chance, and a comment must not swallow the statement below it."""
    if _NEW_LINE.match(line) or line[:_COMPARED_START] == first[:_COMPARED_START]:
        return False
    return not ("# " in first and _STATEMENT.search(line))
