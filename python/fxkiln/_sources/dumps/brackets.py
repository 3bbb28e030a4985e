"""Cuts Python-like text at the punctuation that is outside every bracket and string."""

import re

STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_TOKEN = re.compile(STRING + r"|[()\[\]{}#;,]|(?<![=!<>])=(?!=)")


def words(text: str) -> list[str]:
    return text.split()


def strip_comment(text: str) -> tuple[str, int]:
    """The code of a line, and how many more brackets it opens than it closes."""
    depth = 0
    for token in _TOKEN.finditer(text):
        mark = token[0]
        if mark == "#":
            return text[: token.start()], depth
        depth += (mark in "([{") - (mark in ")]}")
    return text, depth


def split(text: str, separator: str) -> list[str]:
    """The stripped, non-empty pieces between each outermost `,`, `;` or `=`."""
    pieces, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        mark = token[0]
        if mark == separator and depth == 0:
            pieces.append(text[start : token.start()])
            start = token.end()
        depth += (mark in "([{") - (mark in ")]}")
    pieces.append(text[start:])
    return [piece.strip() for piece in pieces if piece.strip()]


def closing(text: str, opening: int) -> int | None:
    """Where the bracket at `opening` closes."""
    depth = 0
    for token in _TOKEN.finditer(text, opening):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0:
            return token.start()
    return None
