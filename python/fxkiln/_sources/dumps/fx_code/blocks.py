"""Finds each `def forward` of a file, joins its lines into statements and nests its submodules."""

import re
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from ...._base.errors import ReadError
from .. import brackets, limits
from ..program import truncated
from ..text import Document
from ..unwrap import Unwrapped

_DEFINITION = re.compile(r"\bdef\s++forward\s*+\(")
_CLASS = re.compile(r"\bclass\s++([^\s(]{0,200}+)\s*+\((?:(?:torch\.)?(?:nn\.|fx\.)?\w*Module\)|\s*+$)")
_PRINTED_CLASS = re.compile(r"GraphModule|<lambda>|Repro|joint_helper|functionalized_joint|inner_f")
_PRINTED_CODE = re.compile(
    r";\s*+\w++ = (?:\w++ = )*+None|torch\.ops\.|: \"?(?:[a-z]{1,2}\d{1,2}\[|Sym\()|\w : torch\.|fx_pytree\."
    r"|^\w++ = (?:\w++ = )++None$|^l_\w++ = L_\w++$"
)
_MODEL_LOCATION = re.compile(r"File: (.{1,1000})")
_ATTRIBUTE_READ = re.compile(r"\w++ = self\.(\w++)\s*+(?:;|$)")
_SUBGRAPH_NAME = re.compile(r"graph|submod|body|_fn|sdpa_(?:score|mask)")
_CLOSING_QUOTES = re.compile(r"(?:```|~~~|\"\"\"|''')\s*+$")


class Code(NamedTuple):
    """One logical line, without comments. `model` is the last `# File:` comment above it."""

    text: str
    line: int
    model: str = ""


@dataclass
class Function:
    source: Unwrapped
    start: int
    line: int
    indent: int
    class_name: str = ""
    class_start: int = 0
    end: int = 0
    code: list[Code] = field(default_factory=list)
    error: ReadError | None = None
    children: list["Function"] = field(default_factory=list)
    # The span in which a repro's inputs, a module tree or an export signature may stand.
    context_start: int = 0
    context_end: int = 0

    @property
    def is_printed(self) -> bool:
        """Whether FX wrote it, not a person."""
        if _PRINTED_CLASS.fullmatch(self.class_name):
            return True
        return any(_PRINTED_CODE.search(code.text) for code in self.code)

    def subgraph_attributes(self) -> list[str]:
        reads = (_ATTRIBUTE_READ.match(code.text) for code in self.code)
        return list(dict.fromkeys(read[1] for read in reads if read and _SUBGRAPH_NAME.search(read[1])))


def find_functions(document: Document) -> list[Function]:
    functions: list[Function] = []
    for position, text in enumerate(document.lines):
        if "forward" not in text or not (match := _DEFINITION.search(text)):
            continue
        prefix = text[: match.start()]
        # The first is a quoted source line; the second, FX code inside a string of an MLIR module.
        if "code: " in prefix or "torch.constant.str" in prefix:
            continue
        if len(functions) == limits.GRAPHS:
            raise ReadError(
                f"the file has more than {limits.GRAPHS:,} graphs, which is the limit",
                line=document.numbers[position],
            )
        indent = len(prefix[len(prefix.rstrip()) :].expandtabs(4))
        function = Function(
            Unwrapped(document, position, prefix), position, document.numbers[position], indent
        )
        _read_body(function)
        _find_class(function, functions[-1].start + 1 if functions else 0)
        functions.append(function)
    roots = _nest(functions)
    for index, root in enumerate(roots):
        root.context_start = min(roots[index - 1].end, root.start) if index else 0
        root.context_end = roots[index + 1].class_start if index + 1 < len(roots) else len(document.lines)
    return roots


def _read_body(function: Function) -> None:
    pending: list[str] = []
    depth, first, last, model, in_metadata = 0, function.line, function.line, "", False
    for position, number, text in function.source.following(function.start):
        text = text.strip()
        if position > function.start and not text.startswith("#") and _starts_other_code(text):
            break
        function.end = position + 1
        if in_metadata or (text.startswith('"""') and not pending):
            in_metadata ^= text.count('"""') % 2 == 1
            continue
        if text.startswith("#"):
            if location := _MODEL_LOCATION.search(text):
                model = "".join(filter(str.isprintable, location[1]))
            elif "No stacktrace" in text:
                model = ""
            continue
        if len(text) > limits.STATEMENT_CHARACTERS or len(function.code) > 2 * limits.NODES:
            function.error = ReadError(
                f"the graph is over the limit of {limits.NODES:,} nodes, "
                f"or of {limits.STATEMENT_CHARACTERS:,} characters in a line",
                line=number,
            )
            return
        code, opened = brackets.strip_comment(_CLOSING_QUOTES.sub("", text))
        code = code.strip()
        if not code:
            continue
        first, last, depth = first if pending else number, number, depth + opened
        pending.append(code.removesuffix("\\"))
        if depth > 0 or code.endswith("\\"):
            continue
        function.code.append(Code(brackets.joined(pending), first, model))
        if re.match(r"return\b", pending[0]) or pending == ["pass"]:
            return
        pending, depth = [], 0
    if pending:
        function.error = truncated("a bracket of this statement is never closed", first)
    else:
        function.error = truncated("forward ends here without a return", last)


def _starts_other_code(text: str) -> bool:
    return text.startswith(("def ", "class ", "```", "~~~")) or (
        "def forward(" in text and "code: " not in text
    )


def _find_class(function: Function, stop: int) -> None:
    function.class_start = function.start
    for position, _, text in islice(function.source.preceding(function.start, stop), 20_000):
        if match := _CLASS.search(text):
            function.class_name, function.class_start = match[1], position
            return
        if re.match(r"\s*+(?:return\b|```|~~~|class )", text):
            return


def _nest(functions: list[Function]) -> list[Function]:
    roots: list[Function] = []
    ancestors: list[Function] = []
    wanted: dict[int, list[str]] = {}
    for function in functions:
        if not ancestors or not _adjoins(ancestors[-1], function):
            ancestors = []
        while ancestors and not _belongs(function, ancestors[-1], wanted):
            ancestors.pop()
        if len(ancestors) > limits.NESTING:
            raise ReadError(
                f"graphs nest more than {limits.NESTING} deep, which is the limit", line=function.line
            )
        (ancestors[-1].children if ancestors else roots).append(function)
        ancestors.append(function)
        ancestors[0].end = function.end
    return roots


def _adjoins(previous: Function, function: Function) -> bool:
    between = function.source.following(previous.end, function.class_start)
    return function.class_start < function.start and not any(
        line.text.strip() and not line.text.lstrip().startswith("#") for line in between
    )


def _belongs(function: Function, parent: Function, wanted: dict[int, list[str]]) -> bool:
    if function.indent != parent.indent:
        return function.indent > parent.indent
    # With indentation lost, only the parent's use of the class tells.
    if parent.start not in wanted:
        calls = (name for code in parent.code for name in re.findall(r"self\.(\w++)\(", code.text))
        wanted[parent.start] = [*parent.subgraph_attributes(), *(f"{name}()" for name in calls)]
    names = wanted[parent.start]
    for use in (function.class_name, f"{function.class_name}()"):
        if use in names:
            return all(child.class_name != function.class_name for child in parent.children)
    is_anonymous = function.class_name in ("<lambda>", "GraphModule", "")
    return is_anonymous and len(parent.children) < sum(not name.endswith("()") for name in names)
