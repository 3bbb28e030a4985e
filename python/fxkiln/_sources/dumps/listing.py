"""The grammar of node listings: print(gm.graph) and print_tabular."""

import re
from typing import Any, cast

from ..._base.errors import ReadError
from . import brackets, limits
from .annotations import parse_annotation
from .listing_blocks import NODE, Listing
from .literals import CPU, UNKNOWN, excerpt, named_constant
from .program import Kind, OpName, Ref, SourceProgram, Type, refs, truncated

_CALL = re.compile(r"\]\(args = (?=\()")
_ROW = re.compile(r"(\w++)\s++(\w++)\s++(<.{1,300}?>(?=\s++\()|\S++)\s++(\(.*)")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+(?:e[-+]?\d++)?|inf)")
_COMPLEX = re.compile(r"\(-?{0}[-+]{0}j\)|-?{0}j\b".format(r"\d++\.?\d*+(?:e[-+]?\d++)?"))
_QUOTED = re.compile(brackets.STRING)
_WORD_END = re.compile(r"[(\[{]|[)\]}]|,(?=[\s)%]|$)|: ")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KINDS = ("call_function", "call_method", "call_module", "get_attr")
# These take a message last, in which a listing's commas do not separate arguments.
_MESSAGE_POSITIONS = {"_assert_scalar": 1, "_assert_async": 1, "_assert": 1, "_functional_assert_async": 1}


def parse_listing(listing: Listing) -> SourceProgram:
    if listing.error:
        raise listing.error
    parser = _Parser(listing.line)
    for name in listing.header_inputs:
        parser.define(name, "placeholder", name, (), {}, listing.line)
    for _, number, text in listing.rows:
        (parser.row if listing.is_table else parser.node)(text, number)
    return parser.program


class _Parser:
    def __init__(self, line: int) -> None:
        self.program = SourceProgram(line)
        self._names: dict[str, Ref] = {}
        self._users: dict[str, int] = {}

    def node(self, text: str, line: int) -> None:
        if text.startswith("return"):
            self.program.result = _Values(text[6:], self._names, line, bare_names=True).whole()
            self.program.result_line = line
            self._check_return(text[6:].strip(), line)
            return
        match = NODE.match(text)
        if match is None:
            raise ReadError(f"{excerpt(text)} is not a node of a listing", line=line)
        if users := re.search(r"users=(\d{1,9})\]", match["type"]):
            self._users[match["name"]] = int(users[1])
        annotation = re.search(r'"([^"]*+)"', match["type"])
        declared = parse_annotation(annotation[1] if annotation else match["type"].partition("[")[0])
        rest = text[match.end() :]
        args: Any = ()
        kwargs = {}
        if match["kind"].startswith("call"):
            call = _CALL.search(rest)
            if call is None:
                raise truncated("this node has no arguments", line)
            target = rest[: call.start()]
            values = _Values(rest[call.end() :], self._names, line, bare_names=False)
            args = values.next()
            values.expect(", kwargs = ")
            kwargs = values.next()
            values.expect(")")
        else:
            target = rest.partition("]")[0]
        message = next((at for name, at in _MESSAGE_POSITIONS.items() if name in target.split(".")), None)
        if message is not None and len(args) > message:
            args = (*args[:message], ", ".join(map(str, args[message:])))
        elif "einsum" in target.split("."):
            words = [arg for arg in args if isinstance(arg, str)]
            args = (", ".join(words), *args[len(words) :])
        self.define(match["name"], match["kind"], target, args, kwargs, line, declared)

    def _check_return(self, text: str, line: int) -> None:
        """A cut in the last line can leave the name of another node, such as add from add_12."""
        users = sum(self.program.result in refs((s.args, s.kwargs)) for s in self.program.statements)
        if not text or (text in self._users and users >= self._users[text] and users > 0):
            raise truncated("the return is incomplete", line)

    def row(self, text: str, line: int) -> None:
        match = _ROW.fullmatch(text)
        if match is None:
            raise ReadError(f"{excerpt(text)} is not a row of print_tabular", line=line)
        kind, name, target, rest = match.groups()
        values = _Values(rest, self._names, line, bare_names=True)
        args, kwargs = values.next(), values.whole()
        if kind == "output" and len(args) == 1:
            self.program.result, self.program.result_line = args[0], line
        else:
            self.define(name, kind, target, args, kwargs, line)

    def define(
        self,
        name: str,
        kind: str,
        target: str,
        args: Any,
        kwargs: Any,
        line: int,
        declared: Type | None = None,
    ) -> None:
        if kind == "placeholder":
            if not target.startswith("*"):
                self._names[name] = self.program.add_parameter(
                    target if target.isidentifier() else name, line, declared
                )
        elif kind not in _KINDS or not isinstance(args, tuple) or not isinstance(kwargs, dict):
            raise ReadError(f"{name} is not a well-formed node", line=line)
        elif target != "_guards_fn":
            self._names[name] = self.program.add(
                name, cast(Kind, kind), target, args, kwargs, line=line, type=declared
            )


class _Values:
    """Reads arguments. A listing prints them with str, so its strings have no quotes."""

    def __init__(self, text: str, names: dict[str, Ref], line: int, bare_names: bool) -> None:
        self._text, self._names, self._line, self._bare_names = text, names, line, bare_names
        self._at = 0

    def whole(self) -> Any:
        value = self.next()
        if self._text[self._at :].strip():
            raise self._error("unexpected text")
        return value

    def expect(self, text: str) -> None:
        if not self._take(text):
            raise self._error(f"expected {text.strip()!r}")

    def next(self, depth: int = 0, bare_names: bool = False) -> Any:
        if depth > limits.NESTING:
            raise ReadError(
                f"a value nests more than {limits.NESTING} deep, which is the limit", line=self._line
            )
        while self._take(" "):
            pass
        bare_names |= self._bare_names
        if self._take("slice("):
            parts = self._items(")", depth, bare_names=True)
            if len(parts) != 3:
                raise self._error("a slice needs three parts")
            return slice(*parts)
        if self._take("torch.Size("):
            sizes = self.next(depth + 1, bare_names=True)
            self.expect(")")
            return sizes
        if number := _COMPLEX.match(self._text, self._at):
            self._at = number.end()
            return complex(number[0])
        if self._take("("):
            return tuple(self._items(")", depth, bare_names))
        if self._take("["):
            return self._items("]", depth, bare_names)
        if self._take("{"):
            return dict(self._items("}", depth, bare_names))
        if quoted := _QUOTED.match(self._text, self._at):
            self._at = quoted.end()
            return quoted[0][1:-1]
        return self._atom(self._word(), bare_names)

    def _items(self, closer: str, depth: int, bare_names: bool) -> list[Any]:
        items: list[Any] = []
        while not self._take(closer):
            if closer == "}":
                key = self._word(is_key=True).strip("'\"")
                self.expect(": ")
                items.append((key, self.next(depth + 1, bare_names)))
            else:
                items.append(self.next(depth + 1, bare_names))
            if not self._take(",") and not self._text.startswith(closer, self._at):
                raise self._error(f"expected {closer!r}")
        return items

    def _word(self, is_key: bool = False) -> str:
        start, depth = self._at, 0
        self._at = len(self._text)
        for mark in _WORD_END.finditer(self._text, start):
            if mark[0] in _CLOSERS:
                depth += 1
            elif depth:
                depth -= mark[0] in ")]}"
            elif is_key or mark[0] != ": ":
                self._at = mark.start()
                break
        return self._text[start : self._at].strip()

    def _atom(self, word: str, bare_names: bool) -> Any:
        if word.startswith("%") or (bare_names and word in self._names):
            if word.lstrip("%") not in self._names:
                raise truncated(f"{excerpt(word)} is used but never defined", self._line)
            return self._names[word.lstrip("%")]
        if len(word) < 400 and _NUMBER.fullmatch(word):
            return int(word) if word.lstrip("+-").isdigit() else float(word)
        if (constant := named_constant(word)) is not UNKNOWN:
            return constant
        if word.startswith("device(") or re.fullmatch(r"(?:cuda|cpu|xpu|mps|hpu|meta):\d++", word):
            return CPU
        if word.startswith(("aten.", "torch.ops.")):
            return OpName(word)
        if word == "..." or (bare_names and word.isidentifier()):
            raise truncated(f"{excerpt(word)} is used but never defined", self._line)
        return word

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _error(self, reason: str) -> ReadError:
        if self._at >= len(self._text):
            return truncated("this line ends inside its arguments", self._line)
        return ReadError(f"{reason} at {excerpt(self._text[self._at :])}", line=self._line)
