"""Finds the node listings and tables of a file."""

import re
from dataclasses import dataclass, field
from itertools import islice

from ..._base.errors import ReadError
from . import limits
from .program import truncated
from .text import Document
from .unwrap import Line, Unwrapped

NODE = re.compile(
    r"%(?P<name>\w++)\s*+:(?P<type>[^%]{0,2000}?)=\s*+"
    r"(?P<kind>placeholder|get_attr|call_function|call_method|call_module)\[target="
)
_HEADER = re.compile(r"\bgraph\(([\w, :.]*+)\)[^:]{0,200}:\s*+$")
_TABLE_HEADER = re.compile(r"\bopcode\s++name\s++target\s++args\s++kwargs")
_TABLE_ROW = re.compile(r"(?:placeholder|get_attr|call_function|call_method|call_module|output)\s")


@dataclass
class Listing:
    source: Unwrapped
    start: int
    line: int
    is_table: bool = False
    header_inputs: list[str] = field(default_factory=list)
    rows: list[Line] = field(default_factory=list)
    error: ReadError | None = None
    # Error messages and Inductor's comments quote nodes that are not a whole graph.
    is_fragment: bool = False


def find_listings(document: Document) -> list[Listing]:
    listings: list[Listing] = []
    taken: set[int] = set()
    for position, text in enumerate(document.lines):
        if ("[target=" not in text and "opcode" not in text) or position in taken:
            continue
        match = _TABLE_HEADER.search(text) or NODE.search(text)
        if match is None:
            continue
        prefix = text[: match.start()]
        listing = Listing(Unwrapped(document, position, prefix), position, document.numbers[position])
        listing.is_table = match.re is _TABLE_HEADER
        _read_rows(listing)
        taken.update(row.position for row in listing.rows)
        if not listing.is_table:
            _read_header(listing, document)
        if not (listing.is_fragment and listings):
            listings.append(listing)
        if len(listings) > limits.GRAPHS:
            raise ReadError(
                f"the file has more than {limits.GRAPHS:,} graphs, which is the limit", line=listing.line
            )
    return listings


def _read_header(listing: Listing, document: Document) -> None:
    earlier = range(listing.start - 1, max(listing.start - 4, -1), -1)
    above = [document.lines[position] for position in earlier if document.lines[position].strip()][:1]
    if listing.source.prefixed:
        above += [line.text for line in islice(listing.source.preceding(listing.start), 1)]
    if header := next(filter(None, map(_HEADER.search, above)), None):
        listing.header_inputs = [
            part.partition(":")[0].strip() for part in header[1].split(",") if part.strip()
        ]
    else:
        listing.is_fragment = listing.error is not None or any("Graph fragment" in text for text in above)


def _read_rows(listing: Listing) -> None:
    last = listing.line
    for position, number, text in listing.source.following(listing.start + listing.is_table):
        text = text.strip().removesuffix("```")
        if not text or text.startswith(("#", "---")):
            continue
        if text == "...":
            listing.error = truncated("nodes are left out here", number)
            return
        if not (_TABLE_ROW.match(text) if listing.is_table else re.match(r"%|return\b", text)):
            break
        if len(listing.rows) > limits.NODES:
            listing.error = ReadError(
                f"the graph has more than {limits.NODES:,} nodes, which is the limit", line=number
            )
            return
        listing.rows.append(Line(position, number, text))
        last = number
        if text.startswith(("return", "output")):
            return
    listing.error = truncated("the nodes end here without a return", last)
