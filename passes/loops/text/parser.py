"""Reads programs. Whatever is wrong with the text or with what it describes is a ReadError with a line."""

import ast
import typing
import warnings
from typing import Any

import numpy as np

from ...._base.dtypes import NUMPY
from ...._base.errors import ReadError
from ...._base.report import SourceOp
from .. import dtypes
from ..buffer import Buffer, Role
from ..index import Index, Symbol
from ..nodes import Node, Store
from ..program import Program
from ..verifier import Violation, verify
from .expression_parser import error, items_of
from .schema import fields_of, item_hint
from .value_parser import ValueParser, built

_ROLES = [role for role in typing.get_args(Role) if role != "status"]
_SIZE_FIELDS = {"minimum": int, "example": int, "name": str}


def statements_of(text: str) -> list[ast.stmt]:
    if "\0" in text:
        raise ReadError(
            "this is not text: it has a null byte", line=text.count("\n", 0, text.index("\0")) + 1
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text).body
    except SyntaxError as failure:
        raise ReadError(failure.msg, line=failure.lineno or 1) from None
    except (RecursionError, MemoryError):
        lengths = [len(line) for line in text.split("\n")]
        raise ReadError("an expression is nested too deeply", line=lengths.index(max(lengths)) + 1) from None


def parse_program(function: ast.stmt, source: str | None = None) -> Program:
    """With a `source`, a node that has no origins gets its own line there as one."""
    if not isinstance(function, ast.FunctionDef):
        raise error(function, "expected a function, as in def main(x: f32[4]):")
    parser = _ProgramParser(function, source)
    try:
        verify(parser.program)
    except Violation as violation:
        places = (violation.node, violation.part), (violation.node, None), (None, violation.part)
        at = next((parser.places[place] for place in places if place in parser.places), function)
        raise error(at, str(violation)) from None
    return parser.program


def parse_unverified(function: ast.stmt) -> Program:
    """For part of a program, whose nests may read what none of them writes."""
    assert isinstance(function, ast.FunctionDef)
    return _ProgramParser(function, None).program


class _ProgramParser:
    def __init__(self, function: ast.FunctionDef, source: str | None) -> None:
        self.program = Program(_name_of(function))
        # Where each node, each of a node's stores and operands, and each buffer stands.
        self.places: dict[tuple[Node | None, object], ast.AST] = {}
        self._source = source
        self._buffers: dict[str, Buffer] = {}
        self._values = ValueParser(self._buffers, {})

        # The sizes come first, since the parameters' types use them.
        *body, last = [statement for statement in function.body if not self._size(statement)] or [function]
        self._parameters(function)
        for statement in body:
            try:
                self._statement(statement)
            except RecursionError:
                raise error(statement, "an expression is nested too deeply") from None
        if not isinstance(last, ast.Return):
            raise error(last, "a function must end with return")
        self.program.results = [self._result(item) for item in (items_of(last.value) if last.value else ())]

    def _size(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign(targets=[ast.Name() as name], value=ast.Call(func=ast.Name(id="size")) as call):
                keywords = {str(keyword.arg): keyword.value for keyword in call.keywords}
                if call.args or not keywords.keys() <= _SIZE_FIELDS.keys():
                    raise error(call, f"size takes {', '.join(f'{key}=' for key in _SIZE_FIELDS)}")
                given = {key: self._values.value(tree, _SIZE_FIELDS[key]) for key, tree in keywords.items()}
                symbol = Symbol(**{"name": name.id, **given})
                if self.program.symbols.setdefault(symbol.name, symbol) is not symbol:
                    raise error(name, f"{symbol.name} is already defined")
                self._values.define(name, symbol.index)
                return True
        return False

    def _parameters(self, function: ast.FunctionDef) -> None:
        listed = function.args
        if listed.posonlyargs or listed.kwonlyargs or listed.vararg or listed.kwarg or listed.defaults:
            raise error(function, "a parameter has only a name and a type")
        for position, parameter in enumerate(listed.args):
            argument: Buffer | Index
            match parameter.annotation:
                case None:
                    raise error(parameter, f"{parameter.arg} needs a type, as in {parameter.arg}: f32[4]")
                case ast.Subscript() as tensor:
                    argument = Buffer(*self._type(tensor), "input", f"input {position}")
                case ast.Call(func=ast.Name(id="input")) as call:
                    argument = self._buffer(call, "input")
                case size:
                    argument = self._values.index(size)
            if isinstance(argument, Buffer):
                self._declare(parameter, parameter.arg, argument)
            self.program.arguments.append(argument)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.With():
                node = self._block(statement, Node, self._values, [])
                if self._source is not None and not node.origins:
                    node.origins = (SourceOp(type(node).__name__, "", f"{self._source}:{statement.lineno}"),)
                self.program.nodes.append(node)
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id=role)) as call) if (
                role in _ROLES
            ):
                self._declare(statement, name, self._buffer(call, role))
            case ast.Expr(value=ast.Call(func=ast.Name(id="update"), args=[old, new], keywords=[])):
                if (updated := self._values.buffer(old)) in self.program.updates:
                    raise error(statement, f"{updated.label} is updated twice")
                self.program.updates[updated] = self._values.buffer(new)
            case _:
                buffers = "|".join(_ROLES)
                raise error(
                    statement, f"expected NAME = size|{buffers}(...), with NODE(...) or update(old, new)"
                )

    def _type(self, tree: ast.expr) -> tuple[tuple[Index, ...], str]:
        match tree:
            case ast.Subscript(value=ast.Name(id=dtype), slice=sizes) if dtype in dtypes.SIZES:
                return tuple([self._values.size(size) for size in items_of(sizes)]), dtype
        raise error(tree, f"expected a type, as in f32[4, 8]; the elements are {', '.join(dtypes.SIZES)}")

    def _buffer(self, call: ast.Call, role: str) -> Buffer:
        shape, dtype = self._type(call.args[0] if len(call.args) == 1 else call)
        given: dict[str, Any] = {"shape": shape, "dtype": dtype, "role": role}
        for keyword in call.keywords:
            if keyword.arg == "data":
                given["data"] = self._data(keyword.value, dtype)
            else:
                self._values.give(keyword.value, Buffer, keyword.arg or "**", given, without=["label"])
        return Buffer(**given)

    def _data(self, tree: ast.expr, dtype: str) -> bytes:
        if isinstance(tree, ast.List):
            items = [self._values.expr(item, dtype) for item in tree.elts]
            if any(item.op != "const" or item.dtype != dtypes.computed(dtype) for item in items):
                raise error(tree, f"expected numbers of type {dtype}")
            return np.array([item.detail for item in items], NUMPY[dtype]).tobytes()
        try:
            return bytes.fromhex(self._values.value(tree, str))
        except ValueError:
            raise error(tree, "expected hexadecimal digits, two for each byte") from None

    def _declare(self, at: ast.AST, name: str, buffer: Buffer) -> None:
        if self._buffers.setdefault(name, buffer) is not buffer:
            raise error(at, f"{name} is already declared")
        buffer.label = name
        if buffer.role in ("weight", "state"):
            buffer.name = buffer.name or name
        self.places[None, buffer] = at

    def _block(self, statement: ast.With, base: type, values: ValueParser, parts: list[Any]) -> Any:
        """A node is a scope of its own, and its stages share that. `parts` gathers the node's places."""
        if len(statement.items) != 1 or statement.items[0].optional_vars:
            raise error(statement, "expected with KIND(...):")
        if base is Node:
            values, parts = ValueParser(self._buffers, self._values.scope), []
        kind, given = values.call(statement.items[0].context_expr, base)
        if "dtype" in given:
            if given["dtype"] not in dtypes.SIZES:
                raise error(statement, f"there is no element type {given['dtype']!r}")
            values.slot_dtype = given["dtype"]
        given |= {
            field.name: []
            for field in fields_of(kind)
            if field.hint == list[Store] or field.place == "blocks"
        }
        for inner in statement.body:
            parts.append((self._inner(inner, kind, given, values, parts), inner))
        block = built(statement, kind, given)
        if isinstance(block, Node):
            self._finish(block, statement, values, parts)
        return block

    def _inner(
        self, statement: ast.stmt, kind: type, given: dict[str, Any], values: ValueParser, parts: list[Any]
    ) -> object:
        """Adds what one statement of a block says to `given`, and returns the store or field, if any."""
        fields = {field.name: field for field in fields_of(kind)}
        by_place = {field.place: field for field in fields.values()}
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in fields:
                values.give(value, kind, name, given)
                return None if isinstance(given[name], list) else given[name]
            case ast.Assign(targets=[ast.Name() as named], value=value):
                values.define(named, values.term(value))
            case ast.Assign(targets=[ast.Subscript() as target], value=value) if "stores" in by_place:
                buffer, indices = values.element(target)
                store = Store(buffer, indices, values.expr(value, buffer.dtype))
                _add_store(statement, kind, given, store)
                return store
            case ast.With() if "blocks" in by_place:
                field = by_place["blocks"]
                given[field.name].append(self._block(statement, item_hint(field.hint), values, parts))
            case ast.Pass():
                pass
            case _:
                raise error(statement, f"this statement cannot stand in {kind.__name__}")
        return None

    def _finish(self, node: Node, statement: ast.With, values: ValueParser, parts: list[Any]) -> None:
        for supplied, tree in values.slots.items():
            if supplied not in node.slots:
                raise error(tree, f"{supplied.detail} is not defined")
        self.places |= {(node, part): at for part, at in parts} | {(node, None): statement}

    def _result(self, tree: ast.expr) -> tuple[Buffer, tuple[Index, ...]]:
        match tree:
            case ast.Call(func=ast.Name(id="reshape"), args=[name, shape], keywords=[]):
                return self._values.buffer(name), self._values.value(shape, tuple[Index, ...])
        buffer = self._values.buffer(tree)
        return buffer, buffer.shape


def _add_store(at: ast.stmt, kind: type, given: dict[str, Any], store: Store) -> None:
    """Stores fill the fields that hold them in turn."""
    for field in fields_of(kind):
        if field.hint == list[Store]:
            return given[field.name].append(store)
        if field.hint is Store and given.setdefault(field.name, store) is store:
            return None
    raise error(at, f"this is one store too many for {kind.__name__}")


def _name_of(function: ast.FunctionDef) -> str:
    match function.decorator_list:
        case []:
            return function.name
        case [ast.Call(func=ast.Name(id="named"), args=[ast.Constant(value=str(name))], keywords=[])]:
            return name
    raise error(function.decorator_list[0], 'the only decorator is @named("NAME")')
