"""Prints programs. Equal programs give equal text, whatever made them."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...._base.dtypes import NUMPY
from ..buffer import Buffer
from ..expr import Expr
from ..index import Atom, Index, Symbol, Var
from ..nodes import Node, Store
from ..program import Program
from . import names
from .expression_printer import ExpressionPrinter, number
from .schema import REMARKS, Field, fields_of

_INDENT = "    "
_LONGEST_SIGNATURE = 110
# A longer literal is written in hexadecimal.
_MOST_LISTED = 64


def print_program(program: Program, origins: bool = False) -> str:
    return "\n".join(_ProgramPrinter(program, origins).lines)


def lines_of(program: Program) -> list[tuple[str, Node | None]]:
    """The text line by line, each with the node that it is part of."""
    printer = _ProgramPrinter(program, origins=False)
    return [(line, printer.owners.get(number)) for number, line in enumerate(printer.lines)]


def print_value(value: Any) -> str:
    """Of a dataclass that holds only plain data."""
    return _Values(names.BufferNames(), {}).text(value)


def _given(value: Any) -> Iterator[tuple[Field, Any]]:
    """The fields that are not at their defaults."""
    kind: type = type(value)
    for field in fields_of(kind):
        if (item := getattr(value, field.name)) != field.default:
            yield field, item


class _Values:
    """Prints the values of fields. A loop's first mention declares it."""

    def __init__(self, buffers: names.BufferNames, symbols: dict[Atom, str]) -> None:
        self.buffers, self.atoms = buffers, dict(symbols)
        self.sizes = self.exprs = ExpressionPrinter(buffers, self.atoms)

    def text(self, value: Any) -> str:
        match value:
            case Var() if value not in self.atoms:
                self.atoms[value] = names.unused(value.name, self.atoms.values())
                return f"{self.atoms[value]} < {self.sizes.index(value.extent)}"
            case Var():
                return self.atoms[value]
            case Index():
                return self.sizes.index(value)
            case Expr():
                return self.exprs.expr(value)
            case Buffer():
                return self.buffers[value]
            case list() | tuple():
                return f"[{', '.join([self.text(item) for item in value])}]"
            case str():
                return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
            case _ if dataclasses.is_dataclass(value):
                return self.call(value, _given(value))
        return repr(value)

    def call(self, value: Any, given: Iterable[tuple[Field, Any]]) -> str:
        arguments: list[str] = []
        leads = True
        for field, item in given:
            leads = leads and field.is_positional and not (isinstance(item, Var) and item in self.atoms)
            arguments.append(self.text(item) if leads else f"{field.name}={self.text(item)}")
        return f"{type(value).__name__}({', '.join(arguments)})"


class _ProgramPrinter:
    def __init__(self, program: Program, origins: bool) -> None:
        self.lines: list[str] = []
        self.owners: dict[int, Node] = {}
        self._origins, self._depth = origins, 0
        self._buffers = names.BufferNames()
        self._symbols: dict[Atom, str] = {}
        for symbol in program.symbols.values():
            spelt = symbol.name if names.is_identifier(symbol.name) else "size"
            self._symbols[symbol] = names.unused(spelt, self._symbols.values())
        self._values = _Values(self._buffers, self._symbols)

        self._signature(program)
        self._depth = 1
        for symbol in program.symbols.values():
            self._symbol(symbol)
        for node in program.nodes:
            self._declare([*(found.buffer for found in node.loads), *node.writes])
            start = len(self.lines)
            self._block(node, self._values)
            self.owners |= dict.fromkeys(range(start, len(self.lines)), node)
        self._ending(program)

    def _line(self, text: str) -> None:
        self.lines.append(_INDENT * self._depth + text)

    def _signature(self, program: Program) -> None:
        parameters = []
        for position, argument in enumerate(program.arguments):
            if isinstance(argument, Index):
                parameters.append(f"arg{position}: {self._values.text(argument)}")
                continue
            usual = Buffer(argument.shape, argument.dtype, "input", f"input {position}")
            declared = self._declaration(argument)
            spelt = self._type(argument) if declared == self._declaration(usual) else declared
            parameters.append(f"{self._buffers[argument]}: {spelt}")
        if not (is_plain := names.is_identifier(program.name)):
            self._line(f"@named({self._values.text(program.name)})")
        opening = f"def {program.name if is_plain else '_'}("
        if len(whole := f"{opening}{', '.join(parameters)}):") <= _LONGEST_SIGNATURE:
            self._line(whole)
        else:
            self.lines += [opening, *(f"{_INDENT}{parameter}," for parameter in parameters), "):"]

    def _symbol(self, symbol: Symbol) -> None:
        spelt = self._symbols[symbol]
        name = "" if spelt == symbol.name else f", name={self._values.text(symbol.name)}"
        self._line(f"{spelt} = size(minimum={symbol.minimum}, example={symbol.example}{name})")

    def _type(self, buffer: Buffer) -> str:
        return self._values.sizes.subscripted(buffer.dtype, buffer.shape)

    def _declaration(self, buffer: Buffer) -> str:
        arguments = [self._type(buffer)]
        for field, value in _given(buffer):
            if field.name not in ("shape", "dtype", "role", "label"):
                text = _data(buffer) if field.name == "data" else self._values.text(value)
                arguments.append(f"{field.name}={text}")
        return f"{buffer.role}({', '.join(arguments)})"

    def _declare(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            if buffer not in self._buffers:
                self._declare([buffer.overwrites] if buffer.overwrites else [])
                self._line(f"{self._buffers[buffer]} = {self._declaration(buffer)}")

    def _block(self, block: Any, values: _Values) -> None:
        """A node is a scope of its own, and its stages share that."""
        given = [pair for pair in _given(block) if self._origins or pair[0].name != "origins"]
        if isinstance(block, Node):
            values = _Values(self._buffers, self._symbols)
            values.exprs = ExpressionPrinter(self._buffers, values.atoms, block.exprs, self._line)
        self._line(f"with {values.call(block, [pair for pair in given if pair[0].place == 'header'])}:")
        self._depth += 1
        start = len(self.lines)
        for field, value in sorted(
            given, key=lambda pair: (pair[0].name not in REMARKS, pair[0].place != "named")
        ):
            if field.place == "named":
                self._line(f"{field.name} = {values.text(value)}")
            elif field.place != "header":
                for item in value if isinstance(value, list) else [value]:
                    self._statement(item, values)
        if len(self.lines) == start:
            self._line("pass")
        self._depth -= 1

    def _statement(self, item: Any, values: _Values) -> None:
        if isinstance(item, Store):
            target = values.exprs.subscripted(self._buffers[item.buffer], item.indices)
            self._line(f"{target} = {values.exprs.expr(item.value, bare=True)}")
        else:
            self._block(item, values)

    def _ending(self, program: Program) -> None:
        self._declare([*program.updates, *program.updates.values(), *(each for each, _ in program.results)])
        for old, new in program.updates.items():
            self._line(f"update({self._buffers[old]}, {self._buffers[new]})")
        results = []
        for buffer, shape in program.results:
            name = self._buffers[buffer]
            results.append(name if shape == buffer.shape else f"reshape({name}, {self._values.text(shape)})")
        self._line(f"return {', '.join(results)}".rstrip())


def _data(literal: Buffer) -> str:
    """Numbers, unless they are many or would lose the bits of a NaN."""
    items = np.frombuffer(literal.data, NUMPY[literal.dtype])
    if len(items) > _MOST_LISTED or (items != items).any():
        return f'"{literal.data.hex()}"'
    return f"[{', '.join(number(item.item(), literal.dtype) for item in items)}]"
