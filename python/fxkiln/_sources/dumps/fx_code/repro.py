"""What a minifier repro says around its graph: inputs, buffers, submodules and autocast."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ...._base.errors import ReadError
from ...._base.signature import Size, Symbol
from ...._base.sizes import symbols_in
from .. import brackets
from ..annotations import opaque_size
from ..dtypes import dtype_name
from ..literals import dotted_name, excerpt, literal, parse_python
from ..program import Attribute, Fixed, Integer, Layer, Shaped, SourceProgram, Type, abridged, truncated
from ..sizes import parse_size
from .blocks import Code, Function

_PREAMBLE_LINES = 5000
_SYMBOL_VALUE = re.compile(r"([su]\d++)\s*+=\s*+(\d{1,18})$")
_ARGUMENT_LIST = re.compile(r"args\s*+=\s*+\[\s*+(?:\(|$)")
_UNSUPPORTED_INPUT = re.compile(r"# \w++ was unsupported type for dumping")
_READER_CALL = re.compile(r"reader\.(tensor|symint|const|unsupported|generator|opaque)\(")
_MEMBER = re.compile(r"self\.(\w++)\s*+=\s*+(.+)")
_DEVICE_MOVE = re.compile(r"(?:\.cuda\(\)|\.to\([^()]*+\))$")
_AUTOCAST = re.compile(r"\bautocast=True\b|amp\.autocast\(enabled=True\)")


def read_repro(function: Function, program: SourceProgram) -> None:
    source = function.source
    before = list(islice(source.preceding(function.class_start, function.context_start), _PREAMBLE_LINES))
    before.reverse()
    after = [line for line in source.following(function.end, function.context_end) if line.text]
    members = source.following(function.class_start + 1, function.start)
    for code in _logical_lines(members, re.compile(r"self\.")):
        _member(code, program)
    _note_rounded_buffers(program)

    inputs = list(_reader_inputs(after)) or _listed_inputs(after) or _listed_inputs(before)
    if not inputs:
        if function.class_name == "Repro" and any("def load_args" in line.text for line in after):
            _bind([], program, after[-1].number)
        return
    for line in before:
        if match := _SYMBOL_VALUE.match(line.text.strip()):
            program.symbols[match[1]] = _symbol(match[1], int(match[2]))
    _bind([declared for declared, _ in inputs], program, inputs[-1][1])
    _name_integers(program)
    program.autocast = any(_AUTOCAST.search(line.text) for line in after if "autocast" in line.text)


def _logical_lines(lines: Any, opening: re.Pattern[str]) -> Iterator[Code]:
    """The statements that start with `opening`, each joined into one line."""
    pending: list[str] = []
    depth = first = 0
    in_string = False
    for _, number, text in lines:
        text = text.strip()
        if text.count('"""') % 2 and not pending:
            in_string = not in_string and text == '"""'
        if not pending and (in_string or not opening.match(text)):
            continue
        code, opened = (text, 0) if not pending and text[0] == "#" else brackets.strip_comment(text)
        first, depth = first if pending else number, depth + opened
        pending.append(code.strip())
        if depth <= 0:
            yield Code(brackets.joined(pending), first)
            pending, depth = [], 0
    if pending:
        raise truncated("a bracket of this statement is never closed", first)


def _reader_inputs(lines: list[Any]) -> Iterator[tuple[Type, int]]:
    start = next((i for i, line in enumerate(lines) if "def load_args" in line.text), len(lines))
    stop = next((i for i, line in enumerate(lines) if "load_args._version" in line.text), len(lines))
    opening = re.compile(f"{_READER_CALL.pattern}|{_UNSUPPORTED_INPUT.pattern}")
    for text, line, _ in _logical_lines(lines[start:stop], opening):
        kind = _READER_CALL.match(text)
        if kind is None or kind[1] in ("unsupported", "generator", "opaque", "const"):
            yield Fixed(None), line
            continue
        statement = parse_python(text, line)
        call = statement.value if isinstance(statement, ast.Expr) else None
        if not isinstance(call, ast.Call) or len(call.args) < (2 if kind[1] == "tensor" else 1):
            raise ReadError(f"cannot read the input {excerpt(text)}", line=line)
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        if kind[1] == "symint":
            yield _integer(call.args[0], options.get("expr"), line), line
        else:
            strides = call.args[2] if len(call.args) > 2 else options.get("stride")
            declared = _tensor(call.args[1], strides, options.get("dtype"), line)
            offset = parse_size(ast.unparse(options["storage_offset"])) if "storage_offset" in options else 0
            yield replace(declared, storage_offset=max(offset, 0) if isinstance(offset, int) else 0), line


def _listed_inputs(lines: list[Any]) -> list[tuple[Type, int]]:
    for text, line, _ in _logical_lines(lines, _ARGUMENT_LIST):
        match parse_python(text, line):
            case ast.Assign(value=ast.List(elts=items)) if all(
                isinstance(item, ast.Tuple) and len(item.elts) >= 4 for item in items
            ):
                return [(_tensor(*item.elts[:3], line), line) for item in items]  # type: ignore[attr-defined, call-arg]
    return []


def _integer(value: ast.expr, expression: ast.expr | None, line: int) -> Type:
    example = literal(value, line) if isinstance(value, ast.Constant | ast.UnaryOp) else None
    if isinstance(example, bool | float) or (isinstance(value, ast.Constant) and example is None):
        return Fixed(example)
    if not isinstance(example, int):
        return Integer(opaque_size(ast.unparse(value)))
    return Integer(opaque_size(str(literal(expression, line))) if expression else None, example)


def _tensor(shape: ast.expr, strides: ast.expr | None, dtype: ast.expr | None, line: int) -> Shaped:
    def sizes(node: ast.expr) -> tuple[Size, ...]:
        if isinstance(node, ast.Call) and len(node.args) == 1:
            node = node.args[0]
        if not isinstance(node, ast.Tuple | ast.List):
            raise ReadError(f"expected sizes, not {excerpt(ast.unparse(node))}", line=line)
        return tuple(opaque_size(ast.unparse(size)) for size in node.elts)

    has_strides = strides is not None and not isinstance(strides, ast.Constant)
    name = dtype_name(literal(dtype, line), line) if dtype else "f32"
    return Shaped(name, sizes(shape), sizes(strides) if strides and has_strides else None)


def _bind(inputs: list[Type], program: SourceProgram, line: int) -> None:
    counts = f"the repro lists {len(inputs)} inputs, but forward takes {len(program.parameters)}"
    if len(inputs) < len(program.parameters):
        raise truncated(counts, line)
    if len(inputs) > len(program.parameters):
        raise ReadError(counts, line=line)
    for parameter, declared in zip(program.parameters, inputs, strict=True):
        parameter.type = declared


def _name_integers(program: SourceProgram) -> None:
    """Tie integer inputs to the symbols of the shapes, which repros before 2.13 leave unsaid.

    Dynamo passes each new symbol as an integer just before the first tensor that has it.
    """
    waiting: list[Any] = []
    seen: set[str] = set()
    for parameter in program.parameters:
        declared = parameter.type
        if isinstance(declared, Integer) and declared.value is None:
            waiting.append(parameter)
        elif isinstance(declared, Integer) and declared.value is not None:
            seen.update(symbols_in(declared.value))
        elif isinstance(declared, Shaped):
            sizes = declared.shape + (declared.strides or ())
            new = list(dict.fromkeys(name for size in sizes for name in symbols_in(size) if name not in seen))
            seen.update(new)
            if new and len(waiting) >= len(new):
                _pair(waiting[-len(new) :], new, program)
            waiting = []


def _pair(integers: list[Any], names: list[str], program: SourceProgram) -> None:
    for parameter, name in zip(integers, names, strict=True):
        known = program.symbols.get(name)
        if known is not None and known.example not in (None, parameter.type.example):
            continue
        parameter.type = Integer(name, parameter.type.example)


def _symbol(name: str, example: int) -> Symbol:
    return Symbol(name, minimum=min(example, 1), example=example if example > 1 else None)


def _member(code: Code, program: SourceProgram) -> None:
    text = _DEVICE_MOVE.sub("", code.text)
    if text.startswith("self.register_buffer("):
        match parse_python(text, code.line):
            case ast.Expr(value=ast.Call(args=[ast.Constant(value=str() as name), value])):
                _buffer(name, value, program, code.line)
    elif (member := _MEMBER.match(text)) and not member[2].startswith("<"):
        if not member[2].startswith(("torch.nn.Parameter(", "torch.randn(", "tensor(")):
            program.layers[member[1]] = Layer(member[2], code.line)
        elif isinstance(statement := parse_python(member[2], code.line), ast.Expr):
            _buffer(member[1], statement.value, program, code.line)
    program.training = True  # A repro never calls eval().


def _buffer(name: str, node: ast.expr, program: SourceProgram, line: int) -> None:
    while isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("cuda", "to"):
            node = node.func.value
        elif dotted_name(node.func) == "torch.nn.Parameter" and node.args:
            node = node.args[0]
        else:
            break
    if not isinstance(node, ast.Call) or not node.args:
        return
    options = {keyword.arg: keyword.value for keyword in node.keywords}
    function = dotted_name(node.func)
    if function in ("torch.randn", "torch.randint"):
        shape = options.get("size", node.args[-1])
        declared = _tensor(shape, None, options.get("dtype"), line)
        if function == "torch.randint" and "dtype" not in options:
            declared = Shaped("i64", declared.shape)
        program.attributes[name] = Attribute(line, declared)
    elif function in ("tensor", "torch.tensor"):
        dtype = literal(options["dtype"], line) if "dtype" in options else None
        try:
            value = torch.tensor(literal(node.args[0], line), dtype=dtype)
            if "size" in options:
                value = value.reshape(literal(options["size"], line))
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise ReadError(f"cannot read the values of the buffer {name}", line=line) from None
        program.attributes[name] = Attribute(
            line, Shaped(dtype_name(value.dtype, line), tuple(value.shape)), value
        )


def _note_rounded_buffers(program: SourceProgram) -> None:
    rounded = [
        name
        for name, attribute in program.attributes.items()
        if (value := attribute.value) is not None
        and value.is_floating_point()
        and not torch.equal(value, value.round())
    ]
    if rounded:
        program.assumptions.append(
            f"the values of {abridged(rounded)} are as the printer rounded them; --weights overrides them"
        )
