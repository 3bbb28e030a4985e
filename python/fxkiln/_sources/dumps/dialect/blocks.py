"""Finds the torch-dialect modules of a file, and respells old syntax so that today's MLIR parses it."""

import re
from dataclasses import dataclass, field
from itertools import islice

from ...._base.errors import ReadError
from .. import limits
from ..program import truncated
from ..text import Document
from ..unwrap import Line, Unwrapped

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SYMBOL = r"@(?:[\w.$-]++|" + _STRING + ")"
_FUNCTION = r"(?:builtin\.|func\.|util\.)?func\s++(?:(private|public)\s++)?(" + _SYMBOL + r")\s*+\("
_START = re.compile(
    r"(?<![\w.\"!@%-])(?:(?:builtin\.)?module\s++(?:" + _SYMBOL + r"\s*+)?(?:attributes\s*+)?\{"
    r"|\"(?:builtin\.module|func\.func)\"\(\)|" + _FUNCTION + ")"
)
_GENERIC_FUNCTION = re.compile(r'sym_name = "([^"]++)"(, sym_visibility = "private")?')
_BRACES = re.compile(_STRING + r"|//|[{}()]")
_ALIAS = re.compile(r"\s*+[#!](?!loc)[\w.]++ = ")
_RESOURCE = re.compile(r'\s*+"?([^\s":]++)"?: "0x')
_TRAILING_LOCATION = re.compile(_STRING + r"|\bloc\(|[()]")
_ATEN_OP = re.compile(
    r"(\s*+(?:%[^=]++= )?)torch\.((?:valsem\.|pseudo\.)?(?:aten|prims|quantized_decomposed)\.[\w.]++)"
    r"\s*+([^:{]*+)(?:\{[^{}]*+\}\s*+)?:(.*+)"
)
_NESTED_TYPE = re.compile(r"!torch\.|->|[<>]")
_RESPELLINGS = (
    (re.compile(r"^(\s*+)(?:builtin\.)?func(?=\s)"), r"\1func.func"),
    (re.compile(r"^(\s*+(?:%[^=]++= )?)(?:std\.)?(?=(?:call|call_indirect|constant|return)\b)"), r"\1func."),
    (re.compile(r'opaque<"\w++", "0xDEADBEEF">'), "dense_resource<__elided__>"),
    (re.compile(r'dense<"[^"]{0,200}\.\.\.[^"]{0,200}">|dense<\.\.\.>'), "dense_resource<__elided__>"),
)


@dataclass
class Module:
    start: int
    line: int
    end: int = 0
    lines: list[Line] = field(default_factory=list)
    resources: dict[str, Line] = field(default_factory=dict)
    error: ReadError | None = None

    @property
    def is_torch(self) -> bool:
        return any("!torch." in line.text for line in self.lines)

    def entry_points(self) -> list[tuple[str | None, int]]:
        """Names and lines of the public functions. An object graph has one, without a name."""
        if self.error:
            return [(None, self.line)]  # No choice among its functions would help.
        found = []
        for _, number, text in self.lines:
            if "torch.nn_module" in text and "torch.constant.str" not in text:
                return [(None, self.line)]
            if "func" in text and (function := re.match(r"\s*+" + _FUNCTION, text)):
                found.append((function[2][1:].strip('"'), number, function[1] == "private"))
            elif "function_type" in text and (generic := _GENERIC_FUNCTION.search(text)):
                found.append((generic[1], number, bool(generic[2])))
        public = [function for function in found if not function[2]] or found
        return [(name, number) for name, number, _ in public] or [(None, self.line)]

    def respelled(self) -> list[str]:
        return [_respell(line.text) for line in self.lines]


def find_modules(document: Document) -> list[Module]:
    modules: list[Module] = []
    for position, text in enumerate(document.lines):
        if ("func" not in text and "module" not in text) or (modules and position < modules[-1].end):
            continue
        if "{" not in text and "@" not in text:
            continue
        match = _START.search(text)
        prefix = text[: match.start()] if match else ""
        if match is None or "CHECK" in prefix or "error" in prefix or "note: " in prefix:
            continue
        if len(modules) == limits.GRAPHS:
            raise ReadError(
                f"the file has more than {limits.GRAPHS:,} graphs, which is the limit",
                line=document.numbers[position],
            )
        source = Unwrapped(document, position, prefix)
        module = Module(position, document.numbers[position])
        above = islice(source.preceding(position, modules[-1].end if modules else 0), 1000)
        module.lines = [line for line in above if _ALIAS.match(line.text)][::-1]
        _read_body(module, source)
        _read_resources(module, source)
        modules.append(module)
    return modules


def _read_body(module: Module, source: Unwrapped) -> None:
    """Takes one module, or a run of functions that stand outside any."""
    depth, is_open, is_bare, last = 0, False, False, module.line
    for line in source.following(module.start):
        text = line.text.strip()
        if line.position == module.start:
            is_bare = "module" not in text.partition(" ")[0]
        if text.startswith(("// -----", "```", "~~~")) or text == "...":
            break
        if not text or text.startswith("//"):
            continue
        if is_open and depth == 0 and not text.startswith(("{ ", "->", "attributes")) and text != "{":
            if not (is_bare and re.match(_FUNCTION, text)):
                break
            if text.partition("(")[0] == module.lines[-1].text.partition("(")[0]:
                break
        module.lines.append(line)
        module.end, last = line.position + 1, line.number
        for token in _BRACES.finditer(text):
            if token[0] == "//":
                break
            depth += (token[0] in "({") - (token[0] in ")}")
        is_open = True
        if depth > 4 * limits.NESTING or len(module.lines) > 10 * limits.NODES:
            module.error = ReadError(
                f"the module is over the limit of {limits.NESTING} levels or {limits.NODES:,} nodes",
                line=last,
            )
            return
    if depth > 0:
        module.error = truncated("the module ends here with a brace still open", last)


def _read_resources(module: Module, source: Unwrapped) -> None:
    is_inside = False
    for line in source.following(module.end):
        text = line.text.lstrip()
        if text.startswith("{-#"):
            is_inside = True
        elif text.startswith("#-}") or (not is_inside and text and not text.startswith("#loc")):
            return
        elif resource := _RESOURCE.match(text):
            module.resources[resource[1]] = line._replace(text=text[resource.end() :].rstrip('", '))
        module.end = line.position + 1


def _respell(text: str) -> str:
    if "loc(" in text:
        text = _without_locations(text)
    text = _without_inner_prefixes(text) if "<!torch." in text else text
    if aten := _ATEN_OP.match(text):
        # As a torch.operator, an op parses whatever operands and name it had in its day.
        results, name, operands, types = aten.groups()
        types = types.partition("//")[0]
        taken, arrow, given = types.partition("->")
        if not arrow and not operands.strip():
            taken, given = "", taken
        if not taken.lstrip().startswith("("):
            return f'{results}torch.operator "{name}"({operands}) : ({taken}) -> ({given})'
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _without_inner_prefixes(text: str) -> str:
    """!torch.list<!torch.int> is now spelled !torch.list<int>."""
    depth = 0

    def respell(token: re.Match[str]) -> str:
        nonlocal depth
        depth += (token[0] == "<") - (token[0] == ">")
        return "" if token[0] == "!torch." and depth > 0 else token[0]

    return _NESTED_TYPE.sub(respell, text)


def _without_locations(text: str) -> str:
    """So that MLIR reports the lines of the dump, not those of the model."""
    kept, start, depth = [], 0, 0
    for token in _TRAILING_LOCATION.finditer(text):
        if token[0] == "loc(" and depth == 0:
            kept.append(text[start : token.start()])
            start, depth = len(text), 1
        elif depth and token[0][0] != '"':
            depth += -1 if token[0] == ")" else 1
            start = token.end()
    return "".join([*kept, text[start:]])
