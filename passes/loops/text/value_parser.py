"""The values of dataclass fields from Python's syntax trees, each read as its field's annotation says."""

import ast
import dataclasses
import types
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal

from ...._base.errors import ReadError
from ..buffer import Buffer
from ..expr import Expr
from ..index import Index, Var
from .expression_parser import ExpressionParser, Term, error
from .schema import fields_of, kinds_of

_PLAIN = {int: "an integer", float: "a real number", bool: "True or False", str: "a string"}


class ValueParser(ExpressionParser):
    def __init__(self, buffers: Mapping[str, Buffer], scope: Mapping[str, Term]) -> None:
        super().__init__(buffers, scope)
        self._loops: dict[str, Var] = {}

    def value(self, tree: ast.expr, hint: Any) -> Any:
        origin, parts = typing.get_origin(hint), typing.get_args(hint)
        readers = {Var: self._loop, Index: self.size, Expr: self.expr, Buffer: self.buffer}
        if hint in readers:
            return readers[hint](tree)
        if origin in (types.UnionType, typing.Union):
            return self._any_of(tree, parts)
        if origin in (tuple, list):
            if not isinstance(tree, ast.List | ast.Tuple):
                raise error(tree, "expected a list")
            hints = parts if origin is tuple and parts[-1] is not ... else parts[:1] * len(tree.elts)
            if len(hints) != len(tree.elts):
                raise error(tree, f"expected a list of {len(hints)}")
            return origin([self.value(item, each) for item, each in zip(tree.elts, hints, strict=True)])
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            kind, given = self.call(tree, hint)
            return built(tree, kind, given)
        return _constant(tree, hint)

    def call(self, tree: ast.expr, base: type) -> tuple[type, dict[str, Any]]:
        """`Kind(...)` as the class, which derives from `base`, and the fields that are given."""
        kinds = kinds_of(base)
        match tree:
            case ast.Call(func=ast.Name(id=name), args=arguments) if name in kinds:
                leading = [field for field in fields_of(kinds[name]) if field.is_positional]
                if len(arguments) > len(leading):
                    raise error(
                        tree, f"{name} takes only its first {len(leading)} fields without their names"
                    )
                given = {
                    f.name: self.value(item, f.hint) for f, item in zip(leading, arguments, strict=False)
                }
                return kinds[name], self.keywords(tree, kinds[name], given)
        raise error(tree, f"expected one of {', '.join(f'{name}(...)' for name in sorted(kinds))}")

    def keywords(
        self, call: ast.Call, kind: type, given: dict[str, Any], without: Collection[str] = ()
    ) -> dict[str, Any]:
        for keyword in call.keywords:
            self.give(keyword.value, kind, keyword.arg or "**", given, without)
        return given

    def give(
        self, tree: ast.expr, kind: type, name: str, given: dict[str, Any], without: Collection[str] = ()
    ) -> None:
        """Reads the field `name` of `kind` into `given`."""
        hints = {
            field.name: field.hint
            for field in fields_of(kind)
            if field.place in ("header", "named") and field.name not in without
        }
        if name not in hints:
            raise error(tree, f"{kind.__name__} has no field {name}; it has {', '.join(hints)}")
        if name in given:
            raise error(tree, f"{name} is given twice")
        given[name] = self.value(tree, hints[name])

    def _any_of(self, tree: ast.expr, hints: tuple[Any, ...]) -> Any:
        """The first alternative's error stands for them all."""
        failures = []
        for hint in hints:
            try:
                return self.value(tree, hint)
            except ReadError as failure:
                failures.append(failure)
        raise failures[0]

    def _loop(self, tree: ast.expr) -> Var:
        match tree:
            case ast.Name(id=name) if name in self._loops:
                return self._loops[name]
            case ast.Compare(left=ast.Name() as named, ops=[ast.Lt()], comparators=[extent]):
                loop = self._loops[named.id] = Var(named.id.rstrip("_") or "_", self.size(extent))
                self.define(named, loop.index)
                return loop
        raise error(tree, "expected a new loop, as in i < 8, or the name of an earlier one")


def built(at: ast.AST, kind: type, given: Mapping[str, Any]) -> Any:
    for field in fields_of(kind):
        if field.name not in given and field.default is dataclasses.MISSING:
            raise error(at, f"{kind.__name__} needs its {field.name}")
    return kind(**given)


def _constant(tree: ast.expr, hint: Any) -> Any:
    value: Any = ...
    match tree:
        case ast.Constant():
            value = tree.value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(magnitude) | float(magnitude))):
            value = -magnitude
    if typing.get_origin(hint) is Literal:
        if value not in typing.get_args(hint):
            raise error(tree, f"expected one of {', '.join(map(repr, typing.get_args(hint)))}")
    elif type(value) is not hint:
        raise error(tree, f"expected {_PLAIN.get(hint, 'None')}")
    return value
