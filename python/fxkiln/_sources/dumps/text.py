"""Bytes to lines: undoes whatever changes a whole file, and remembers each line's place in it."""

import codecs
import html
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..._base.errors import ReadError
from .other_formats import refuse_other_formats

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOOKALIKES = {
    **dict.fromkeys("\u00a0\u2007\u2009\u202f", " "),
    **dict.fromkeys("\u200b\u200e\u200f\ufeff\u00ad", ""),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2018\u2019", "'"),
    "\u2212": "-",
    "\u2026": "...",
}
_COLOURS = {
    "\x1b": re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]"),
    "\ufffd[": re.compile(r"\ufffd\[[0-9;]{0,40}m"),
    "\u241b[": re.compile(r"\u241b\[[0-9;]{0,40}m"),
    "^[[": re.compile(r"\^\[\[[0-9;]{0,40}m"),
}
_HTML_TAG = re.compile(r"</?(?:pre|code|span|div|p|br|td|tr)(?: [^<>\n]{0,300})?/?>")
_HTML_ENTITY = re.compile(r"&(?:lt|gt|quot|amp|nbsp|apos|#\d{1,5}|#x[0-9a-fA-F]{1,4});")
_MARKDOWN_ESCAPE = re.compile(r"\\([_*\[\]<>#()=.+\-!|{}~`])")
_JSON_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"\s*+([,:]?)')
_ESCAPED_GRAPH = re.compile(r"def forward\(|graph\(\):|func\.func|opcode  ")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x1b|.)")
_DIFF_HEADER = re.compile(r"^(?:@@ -\d[^\n]{0,40}@@|```diff)", re.MULTILINE)


@dataclass(frozen=True)
class Document:
    lines: list[str]
    numbers: Sequence[int]


def load(data: bytes | str) -> Document:
    if isinstance(data, bytes):
        refuse_other_formats(data)
    text = data if isinstance(data, str) else _decode(data)
    if not text or text.isspace():
        raise ReadError("the file is empty", line=1)
    text = text.replace("\r\n", "\n")
    if "\n" not in text.rstrip():
        text = text.replace("\r", "\n")
    is_notebook = text.lstrip()[:1] == "{" and '"cell_type"' in text
    lines = (text if is_notebook else _plain(text)).split("\n")
    document = Document(lines, range(1, len(lines) + 1))
    if is_notebook:
        return _notebook_text(document)
    if "\\n" in text:
        document = _split_lines(document, _unescaped)
    if "\r" in text:
        document = _split_lines(document, lambda line: line.rstrip("\r").split("\r"))
    if ("@@ -" in text or "```diff" in text) and _DIFF_HEADER.search(text):
        document = _newer_side(document)
    return document


def explain_absence(document: Document) -> ReadError:
    """Say what a file holds, given that it holds no graph."""
    for line, number in zip(document.lines[:1000], document.numbers, strict=False):
        if "\0" in line or line.count("\ufffd") > 3:
            return ReadError("this is a binary file, not a graph dump", line=number)
    first = next((i for i, line in enumerate(document.lines) if line.strip()), None)
    opening = "" if first is None else f" (it starts with {document.lines[first].strip()[:40]!r})"
    return ReadError(
        f"unknown format: no graph found{opening}. Expected FX code (def forward), a node listing "
        "(graph():), a print_tabular table or torch-dialect MLIR",
        line=1 if first is None else document.numbers[first],
    )


def _decode(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:2000]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 0.4 * len(head) and min(even, odd) < 0.05 * len(head):
        return data.decode("utf-16-le" if odd > even else "utf-16-be", "replace")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        if data[error.start] in b"\xa0\x91\x92\x93\x94":  # Windows spaces and quotes.
            return data.decode("cp1252", "replace")
        return data.decode(errors="replace")


def _plain(text: str) -> str:
    for marker, colour in _COLOURS.items():
        if marker in text:
            text = colour.sub("", text)
    if any(tag in text for tag in ("<pre", "<code", "<span", "<br", "<div")):
        text = _HTML_TAG.sub("", text)
    if any(entity in text for entity in ("&quot;", "&lt;", "&gt;", "&nbsp;", "&#")):
        text = _HTML_ENTITY.sub(lambda match: html.unescape(match[0]).replace("\n", " "), text)
    if not text.isascii():
        for lookalike, plain in _LOOKALIKES.items():
            text = text.replace(lookalike, plain)
    if "\\_" in text or "\\[" in text:
        text = _MARKDOWN_ESCAPE.sub(r"\1", text)
    return text


def _split_lines(document: Document, split: Callable[[str], list[str]]) -> Document:
    lines: list[str] = []
    numbers: list[int] = []
    for line, number in zip(document.lines, document.numbers, strict=True):
        parts = split(line)
        lines += parts
        numbers += [number] * len(parts)
    return Document(lines, numbers)


def _unescaped(line: str) -> list[str]:
    """Open a graph that sits in a string literal: repr(gm.code), or a JSON log record."""
    start = _ESCAPED_GRAPH.search(line) if "\\n" in line else None
    if start is None or line.count("\\n", start.end()) < 1 or "code: " in line[: start.start()]:
        return [line]
    closing = re.compile(r"(?<!\\)[\"'](?=\s*+(?:[,}\])]|$))")
    end = closing.search(line, line.rfind("\\n"))

    def character(match: re.Match[str]) -> str:
        code = match[1]
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return {"n": "\n", "t": "\t", "r": ""}.get(code, code)

    return _plain(_ESCAPE.sub(character, line[: end.start()] if end else line)).split("\n")


def _notebook_text(document: Document) -> Document:
    """The strings of a notebook. Read token by token, to keep line numbers and to survive cuts."""
    lines, numbers = [""], [1]
    for line, number in zip(document.lines, document.numbers, strict=True):
        position = line.find('"')
        while position >= 0 and (token := _JSON_STRING.match(line, position)):
            position = line.find('"', token.end())
            try:
                content = "\n" if token[2] == ":" else json.loads(f'"{token[1]}"', strict=False)
            except ValueError:
                content = token[1]
            if not lines[-1]:
                numbers[-1] = number
            first, *rest = _plain(content).replace("\r", "").split("\n")
            lines[-1] += first
            lines += rest
            numbers += [number] * len(rest)
    return Document(lines, numbers)


def _newer_side(document: Document) -> Document:
    """Apply the hunks of a unified diff. A hunk that only removes lines keeps them."""
    lines = list(document.lines)
    index = 0
    while index < len(lines):
        index += 1
        if not _DIFF_HEADER.match(lines[index - 1]):
            continue
        start = index
        while index < len(lines) and lines[index][:1] in "+- ":
            index += 1
        hunk = lines[start:index]
        dropped = "-" if any(line[:1] in ("+", " ") for line in hunk) else "+"
        lines[start:index] = ["" if line[:1] == dropped else line[1:] for line in hunk]
    return Document(lines, document.numbers)
