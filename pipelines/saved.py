"""A compilation as text, from which it can go on: the IR after any pass, under a line that says which."""

import ast
import codecs
import re
from dataclasses import dataclass, field, replace

from iree.compiler import ir

from .._base.errors import ReadError, UsageError
from ..passes.loops.program import Program
from ..passes.loops.text.expression_parser import error
from ..passes.loops.text.parser import parse_program, statements_of
from ..passes.loops.text.printer import print_program, print_value
from ..passes.loops.text.value_parser import ValueParser
from . import parse_target, stages
from .compilation import Compilation, allow_large_programs
from .target import Options

_BYTECODE = b"ML\xefR"
_LOOPS = re.compile(r"^[ \t]*(Pipeline\(|def |@named\()", re.MULTILINE)
_MLIR = re.compile(r"^[ \t]*(module\b.*\{|func\.func )", re.MULTILINE)
_MLIR_HEADER = "// Pipeline("


@dataclass(frozen=True)
class Pipeline:
    """The first line of the text. Text that a person writes may leave out any of it."""

    target: str = ""
    after: str = ""
    options: Options = field(default_factory=Options)
    origins: bool = False  # Whether the loop nests have theirs.


def write(compilation: Compilation, origins: bool = False, resumable: bool = True) -> str:
    """The torch dialect has its locations if it is `resumable`, since the messages of guards quote them."""
    code = compilation.code
    header = Pipeline(compilation.target.name, compilation.after or "", compilation.options)
    if isinstance(code, list):
        header = replace(header, origins=origins)
        return "\n\n".join([print_value(header), *(print_program(program, origins) for program in code)])
    if compilation.is_finished:
        return str(code).strip()
    text = str(code.operation.get_asm(enable_debug_info=origins or resumable)).strip()
    return f"// {print_value(header)}\n{text}" if resumable else text


def read(data: bytes, source: str) -> tuple[ir.Module | list[Program], Pipeline | None]:
    """Tells MLIR from the loop IR by the content. Needs a current MLIR context."""
    try:
        if data.startswith(_BYTECODE):
            return _read_mlir(data, None)
        text = _decoded(data)
        if _LOOPS.search(text) or (source.endswith(".loops") and not _MLIR.search(text)):
            return _read_loops(text, source)
        first = text.partition("\n")[0]
        return _read_mlir(
            text, _header(statements_of(first[3:])[0]) if first.startswith(_MLIR_HEADER) else None
        )
    except ReadError as failure:
        raise ReadError(failure.reason, source=source, line=failure.line) from None


def _decoded(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as failure:
        raise ReadError("this is not UTF-8", line=failure.object.count(b"\n", 0, failure.start) + 1) from None


def _read_mlir(data: bytes | str, header: Pipeline | None) -> tuple[ir.Module, Pipeline | None]:
    try:
        module = ir.Module.parse(data)
    except ir.MLIRError as failure:
        raise ReadError(str(failure)) from None
    if "fxkiln.streamed" in module.operation.attributes:
        return module, Pipeline(after=stages.KERNELS)
    if header is not None and header.after and _side_of(header.after) >= 0:
        raise ReadError(f"the torch dialect does not last until after {header.after}", line=1)
    return module, header


def _read_loops(text: str, source: str) -> tuple[list[Program], Pipeline]:
    allow_large_programs()
    statements, header = statements_of(text), Pipeline()
    if statements and isinstance(statements[0], ast.Expr):
        header = _header(first := statements.pop(0))
        if header.after and _side_of(header.after) != 0:
            raise error(first, f"there is no loop IR after {header.after}")
    if not statements:
        raise ReadError("there is no function", line=text.rstrip("\n").count("\n") + 1)
    # Imports the back ends, whose kinds of node and plan the text may use.
    stages.all_stages()
    programs: dict[str, Program] = {}
    for statement in statements:
        program = parse_program(statement, None if header.origins else source)
        if programs.setdefault(program.name, program) is not program:
            raise error(statement, f"there is already a function {program.name}")
    return list(programs.values()), replace(header, after=header.after or stages.LOOPS)


def _header(statement: ast.stmt) -> Pipeline:
    if not isinstance(statement, ast.Expr):
        raise error(statement, "expected Pipeline(...)")
    header: Pipeline = ValueParser({}, {}).value(statement.value, Pipeline)
    try:
        kind = parse_target(header.target or "cpu").kind
        stages.check_skippable(header.options.skip, kind)
        stages.passes_until(header.after or stages.LOOPS, kind)
    except UsageError as failure:
        raise error(statement, str(failure)) from None
    return header


def _side_of(stage: str) -> int:
    """Negative if the IR is then the torch dialect, zero if it is loops, and positive once it is emitted."""
    done, first, last = (stages.passes_until(each, "cpu") for each in (stage, stages.LOOPS, stages.KERNELS))
    return -1 if done < first else int(done == last)
