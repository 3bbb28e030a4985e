"""Cuts Python-like text at the punctuation that is outside every bracket and string."""

import re

STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_TOKEN = re.compile(STRING + r"|[()\[\]{}#;,]|(?<![=!<>])=(?!=)")
_OPENS_A_SIDE = re.compile(r"(?:^|[=:])\s*+\(")
_ANNOTATED_NAME = re.compile(r"\w++\s*+:\s*+")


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
    return [piece.strip() for piece in _cut(text, separator) if piece.strip()]


def closing(text: str, opening: int) -> int | None:
    """Where the bracket at `opening` closes."""
    depth = 0
    for token in _TOKEN.finditer(text, opening):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0:
            return token.start()
    return None


def joined(lines: list[str]) -> str:
    """One statement from its lines, without the parentheses that a formatter adds to break it.

    Those enclose a whole target, annotation or value.
    """
    text = " ".join(lines)
    if text.startswith("def ") or not _OPENS_A_SIDE.search(text):
        return text
    return "=".join(map(_without_parentheses, _cut(text, "=")))


def _without_parentheses(side: str) -> str:
    name = _ANNOTATED_NAME.match(side)
    code = side[name.end() if name else 0 :].strip()
    if not code.startswith("(") or closing(code, 0) != len(code) - 1:
        return side
    inner = code[1:-1].strip()
    return side.replace(code, inner) if inner and len(_cut(inner, ",")) == 1 else side


def _cut(text: str, separator: str) -> list[str]:
    pieces, start, depth = [], 0, 0
    for token in _TOKEN.finditer(text):
        mark = token[0]
        if mark == separator and depth == 0:
            pieces.append(text[start : token.start()])
            start = token.end()
        depth += (mark in "([{") - (mark in ")]}")
    return [*pieces, text[start:]]
