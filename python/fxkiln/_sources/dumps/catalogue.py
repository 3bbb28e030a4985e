"""Lists the graphs of a file, and parses the chosen one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from ..._base.errors import ReadError, UsageError
from .dialect.blocks import Module, find_modules
from .fx_code.blocks import Function, find_functions
from .listing_blocks import Listing, find_listings
from .text import Document, explain_absence, load
from .wrapped_lines import rejoined

if TYPE_CHECKING:
    from .program import SourceProgram

_TITLE_LINES = 4
_LISTED_IN_ERRORS = 20


@dataclass(frozen=True)
class GraphInfo:
    """One graph of a file. `index` is what selects it."""

    index: int
    line: int
    format: str
    title: str


@dataclass(frozen=True)
class Dump:
    line: int
    format: str
    title: str
    block: Function | Listing | Module
    entry: str | None = None

    def parse(self, shapes: Mapping[str, Any]) -> "SourceProgram":
        # Imported here so that a file is listed or refused without the seconds that torch takes to load.
        from . import layers, listing
        from .dialect import interpreter
        from .fx_code import exported, repro, statements

        if isinstance(self.block, Module):
            return interpreter.parse_mlir(self.block, self.entry, shapes)
        if isinstance(self.block, Listing):
            return listing.parse_listing(self.block)
        program = statements.parse_function(self.block)
        layers.read_module_tree(self.block, program)
        repro.read_repro(self.block, program)
        exported.read_export_signature(self.block, program)
        return program

    @property
    def code(self) -> Any:
        """Equal for two printings of one graph; None where the text around it matters too."""
        block = self.block
        if (
            isinstance(block, Function)
            and not block.children
            and self.format == "FX code"
            and any("[" in signature.text for signature in block.code[:1])
        ):
            return [code.text for code in block.code]
        return [row.text for row in block.rows] if isinstance(block, Listing) else None


def parse_selected(data: bytes | str, select: int | None, shapes: Mapping[str, Any]) -> "SourceProgram":
    document = load(data)
    dumps = find_dumps(document)
    try:
        return choose(dumps, select).parse(shapes)
    except ReadError:
        # Only a failure tells wrapped lines from lines that are equally long.
        if joined := rejoined(document):
            with suppress(ReadError):
                whole = find_dumps(joined[0])
                if select is None or len(whole) == len(dumps):
                    program = choose(whole, select).parse(shapes)
                    program.notes.append(f"rejoined lines that were wrapped at column {joined[1]}")
                    return program
        raise


def find_dumps(document: Document) -> list[Dump]:
    functions, listings, modules = find_functions(document), find_listings(document), find_modules(document)
    dumps = [_code_dump(function, document) for function in functions if function.is_printed]
    dumps += [_listing_dump(listing) for listing in listings if not listing.is_fragment]
    dumps += [
        Dump(line, "MLIR", entry or "forward", module, entry)
        for module in modules
        if module.is_torch
        for entry, line in module.entry_points()
    ]
    # Code without FX's marks is a person's own, or a fragment, unless there is nothing else.
    dumps = dumps or [_code_dump(function, document) for function in functions]
    dumps = dumps or [_listing_dump(listing) for listing in listings]
    if not dumps and modules:
        raise modules[0].error or ReadError("this MLIR is not in the torch dialect", line=modules[0].line)
    if not dumps:
        raise explain_absence(document)
    return sorted(dumps, key=lambda dump: (dump.block.start, dump.line))


def describe(dumps: list[Dump]) -> list[GraphInfo]:
    return [GraphInfo(index, dump.line, dump.format, dump.title) for index, dump in enumerate(dumps)]


def choose(dumps: list[Dump], select: int | None) -> Dump:
    if select is not None and (isinstance(select, bool) or not isinstance(select, int)):
        raise UsageError(f"select must be the number of a graph, not {select!r}")
    if select is not None and 0 <= select < len(dumps):
        return dumps[select]
    first = dumps[0].code
    if select is None and all(first is not None and dump.code == first for dump in dumps[1:]):
        return dumps[0]
    rows = [f"  {info.index}: line {info.line}, {info.format}, {info.title}" for info in describe(dumps)]
    if len(rows) > _LISTED_IN_ERRORS:
        rows[_LISTED_IN_ERRORS:] = ["  (fxkiln inspect lists the rest)"]
    problem = "" if select is None else f"there is no graph {select}: "
    count = "1 graph" if len(dumps) == 1 else f"{len(dumps)} graphs"
    raise ReadError("\n".join([f"{problem}the file holds {count}; choose one with --select N", *rows]))


def _code_dump(function: Function, document: Document) -> Dump:
    above = range(max(function.class_start - _TITLE_LINES, function.context_start), function.class_start + 1)
    texts = [document.lines[position][-300:] for position in above]
    headings = [text.split("====")[-2].strip("= ") for text in texts if text.count("====") >= 2]
    headings += [text.strip("# ") for text in texts if text.startswith("##")]
    is_exported = any("ExportedProgram:" in text for text in texts)
    kind = "repro" if function.class_name == "Repro" else "ExportedProgram" if is_exported else "FX code"
    title = next(filter(None, reversed(headings)), function.class_name or "forward")
    return Dump(function.line, kind, "".join(islice(filter(str.isprintable, title), 100)), function)


def _listing_dump(listing: Listing) -> Dump:
    return Dump(
        listing.line, "table" if listing.is_table else "listing", f"{len(listing.rows)} nodes", listing
    )
